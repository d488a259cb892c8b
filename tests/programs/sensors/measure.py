"""Measures one of these functions, and tells every series: measure.py SETTINGS_AS_JSON FUNCTION [NUMBER]"""

import json
import sys
import time

import simgpu
from scripted import bursts, tell, truth

from itwin_profile import GPUMonitor


class Series(dict):
    def log(self, item, identifier, kind="metric", step=None):
        self.setdefault(identifier, []).append(item)


def sleep(seconds):
    time.sleep(seconds)


def work_in_bursts(seconds):
    bursts(board, seconds)


def rest_then_work():
    time.sleep(1.5)
    board.work(3.5)


def reset_counter():
    time.sleep(3.5)
    board.reset_counter()
    time.sleep(3.5)


def shift_counter(joules):
    time.sleep(3.5)
    board.counter_joules += int(joules)
    time.sleep(3.5)


def inflate_counter(watts):
    start = time.monotonic()
    for _ in range(350):
        time.sleep(0.02)
        board.counter_joules = int(watts * (time.monotonic() - start))


board, series = simgpu.boards()[0], Series()
with GPUMonitor(series, start_timeout=60, **json.loads(sys.argv[1])), truth(board):
    globals()[sys.argv[2]](*map(float, sys.argv[3:]))
tell(series=series)
