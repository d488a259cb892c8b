"""Asks for readings before and after it turns up on boards 1 and 2."""

import dataclasses
import os

import simgpu
from scripted import tell

from itwin_profile import get_gpu_stats, take_snapshots

tell(guessed=get_gpu_stats(), pid=os.getpid())
simgpu.boards()[1].pid = simgpu.boards()[2].pid = os.getpid()
tell(both=get_gpu_stats(), snapshot=dataclasses.asdict(take_snapshots()))
