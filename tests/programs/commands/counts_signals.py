"""Tells how many of one signal it has got by the time that the file `enough` is there."""

import signal
import sys

from scripted import tell, wait_for_file

got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(tell(got=len(got) + 1)))
tell(started=True)
wait_for_file("enough")
