"""Running a program on operands. `dispatch` has the call path, and `caches` all that is kept."""
