"""Prints when a script began and ended, so that a test need not ask the profiler. The script imports it first."""

import json
import os
import time

_BEGAN = time.time()


def end(began=_BEGAN):
    line = {"local_rank": int(os.environ.get("LOCAL_RANK", 0)), "began": began, "ended": time.time()}
    os.write(1, f"\nLIFETIME {json.dumps(line)}\n".encode())
