"""Thin layers over `GPUMonitor` for other frameworks. Each needs its extra."""
