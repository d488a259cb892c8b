"""The code of the sampler process, which reads the sensors, records, and delivers. Start at `main.py`."""
