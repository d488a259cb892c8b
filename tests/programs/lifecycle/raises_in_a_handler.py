"""A signal's handler raises while the program collects garbage all the time. Tells how many exceptions were lost."""

import json
import signal
import time

from scripted import tell

from itwin_profile import GPUMonitor

TEXT = json.dumps([[number] for number in range(20_000)])


def preempt(number, frame):
    handled.append(number)
    raise TimeoutError


signal.signal(signal.SIGALRM, preempt)
lost = 0
with GPUMonitor():
    for _ in range(60):
        handled = []
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while not handled:
                json.loads(TEXT)
            time.sleep(0)
            lost += 1
        except TimeoutError:
            pass
tell(lost=lost)
