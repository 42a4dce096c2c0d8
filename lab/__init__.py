"""Whole experiments from one call: the local launcher, the simulator and baselines."""
