"""Measures three seconds from an unusual place: called_from.py PLACE"""

import multiprocessing
import sys
import threading
import time

from file_logger import FileLogger

from itwin_profile import GPUMonitor


def train():
    with GPUMonitor(FileLogger()):
        time.sleep(3)


def run(worker):
    worker.start()
    worker.join()


match sys.argv[1]:
    case "daemonic process":
        run(multiprocessing.Process(target=train, daemon=True))
    case "thread":
        run(threading.Thread(target=train))
    case "thread that ends first":
        monitor = GPUMonitor(FileLogger())
        run(threading.Thread(target=monitor.start))
        time.sleep(3)
        monitor.stop()
    case "never stopped":
        GPUMonitor(FileLogger()).start()
        time.sleep(3)
