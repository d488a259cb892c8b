"""`trial`: runs a script for a few steps with and without one change, where it can alter nothing.

`runner` alternates the runs, `sandbox` isolates each, and inside it `probe` makes one of the `changes` and times it.
"""
