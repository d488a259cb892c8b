"""Scores our advice on public training scripts. docs/benchmarks.md has the method."""
