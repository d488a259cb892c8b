"""A rank with no framework. It trains for some seconds, or until the file `enough` is there."""

import os
import sys
import time

from scripted import note_training, tell

from itwin_profile.common.ranks import discover_rank

rank, end = discover_rank().global_rank, time.monotonic() + float(sys.argv[1])
tell(**{f"training_{rank}": os.getpid()})
while time.monotonic() < end and not os.path.exists("enough"):
    note_training(rank)
    time.sleep(0.05)
    if os.path.exists("fail") and rank == 1:
        tell(raised_at=time.time())
        sys.exit(3)
