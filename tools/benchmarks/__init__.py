"""oprt beside its peers, on one GPU, in one run. `tools/bench` starts it."""
