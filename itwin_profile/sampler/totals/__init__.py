"""Running totals per phase and per line of code, from what the trainer reports and what its GPUs did."""
