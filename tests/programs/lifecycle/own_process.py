"""Runs `profile_gpu_utilization` in a process of its own, as itwinai does."""

import multiprocessing
import sys
import time

from file_logger import FileLogger
from scripted import wait_for_file

from itwin_profile import profile_gpu_utilization

with multiprocessing.Manager() as manager:
    flag = manager.Value("b", False)
    arguments = (flag, 1, 0, FileLogger(), None, None, 0.25, 0)
    process = multiprocessing.Process(target=profile_gpu_utilization, args=arguments)
    process.start()
    wait_for_file("logged.txt")
    time.sleep(1)
    flag.value = True
    process.join()
sys.exit(process.exitcode)
