"""The trainer's side of a measurement: one quiet thread that keeps a sampler running and informed."""
