"""Live traffic on a simulated clock, for the tests and the benchmarks."""
