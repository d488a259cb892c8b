"""Benchmarks on the simulated driver. `make benchmark` runs them; docs/benchmarks.md has the method."""
