"""GPUs that are read through Prometheus: live in the sampler, or after the fact for `fetch`."""
