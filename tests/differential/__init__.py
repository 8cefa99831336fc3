"""Seeded random programs, run by oprt and judged by a float64 reference in torch.

`drawing` makes a `program` from a seed and the `table` of ops. `checking` runs its source, and
compares with `reference`, whose tolerance comes from `noise`. `shrinking` cuts a failure down.
"""
