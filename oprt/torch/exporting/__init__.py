"""oprt's calls in ATen's operators: the reverse of `aten`."""
