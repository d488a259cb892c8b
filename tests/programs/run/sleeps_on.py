"""Tells when it has run for a second, and sleeps on."""

import time

from scripted import tell

time.sleep(1)
tell(started=True)
time.sleep(300)
