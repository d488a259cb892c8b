"""Real parts for the tests to use: processes, trackers, a browser. Only the GPU is simulated."""
