"""Rank 1 exits with 3 if given `--m`, and raises otherwise. Rank 0 would go on for long."""

import os
import sys
import time

import scripted

scripted.meet(2)
time.sleep(1 if os.environ["RANK"] == "1" else 1000)
sys.exit(3) if sys.argv[1:] == ["--m"] else 1 / 0
