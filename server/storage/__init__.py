"""Experiments on disk, and the commits that replies wait for."""
