"""What plugin authors use: a kernel for one op, raw CUDA C++, new ops, and discovery."""
