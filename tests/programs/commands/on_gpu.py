"""Has the driver list it on one GPU, and works there. Under `python -S` it stands for a program that is not Python."""

import os
import sys

import simgpu
from scripted import tell, truth

board = simgpu.boards()[int(sys.argv[1])]
board.pid = os.getpid()
tell(on_gpu=True)
with truth(board):
    board.work(float(sys.argv[2]), watts=500)
