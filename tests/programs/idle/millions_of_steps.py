"""Two million steps on four threads."""

import threading

from itwin_profile import GPUMonitor, phase, step


def work():
    for _ in range(500_000):
        with phase("step"):
            step(samples=2)


with GPUMonitor(warmup_time=0, start_timeout=60):
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
