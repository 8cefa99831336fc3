"""What users call. Each turns its arguments into a program and operands, for `runtime/` to run."""
