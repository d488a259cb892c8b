"""From the recording to the loggers. The recording is the queue, so an outage costs no memory."""
