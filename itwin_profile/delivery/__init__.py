"""From the recording to the loggers. The recording is the queue, so an outage costs no memory.

This runs in the sampler while training does, then in the finalizer, and at any later time in `sync`.
"""
