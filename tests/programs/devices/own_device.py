"""measure.py, with a CUDA_VISIBLE_DEVICES for each rank: own_device.py DEVICE..."""

import os
import runpy
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1 + int(os.environ["RANK"])]
runpy.run_module("measure")
