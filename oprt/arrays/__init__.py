"""`Tensor`, and one small adapter for each array library."""
