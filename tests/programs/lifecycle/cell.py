"""The text of the cell that notebook.py runs."""

import time

from itwin_profile import GPUMonitor
from itwin_profile.loggers import Logger


class FileLogger(Logger):
    def log(self, item, identifier, kind="metric", step=None, batch_idx=None, **kwargs):
        with open("logged.txt", "a") as file:
            print(identifier, step, item, file=file)


with GPUMonitor(FileLogger()):
    time.sleep(1)
