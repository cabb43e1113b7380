"""Simulated click logs, for the demo, the tests and the benchmarks."""
