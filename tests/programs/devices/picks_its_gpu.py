"""Sets CUDA_VISIBLE_DEVICES, and works on that board without torch. The driver does not list it, as in a container."""

import os
import time

import simgpu

os.environ["CUDA_VISIBLE_DEVICES"] = "1"
time.sleep(2)
simgpu.boards()[1].work(3, 400)
