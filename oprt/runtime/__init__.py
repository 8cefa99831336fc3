"""Running ops on real arrays: trace, plan, cache, launch."""
