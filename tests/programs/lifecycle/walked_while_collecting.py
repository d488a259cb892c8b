"""Recurses while another thread walks its stack, and collections keep handing the interpreter over."""

import gc
import sys
import threading
import time

from itwin_profile.common.threads import stack_of

main, walks = threading.get_ident(), []


def walk():
    while len(walks) < 3000:
        walks.append(len([(frame.f_code, frame.f_lineno) for frame in stack_of(main)]))


def recurse(depth):
    if depth % 40 == 0:
        time.sleep(0)
    return [recurse(depth - 1)] if depth else []


gc.callbacks.append(lambda phase, details: time.sleep(0))
gc.set_threshold(50)
sys.setswitchinterval(1e-4)
(walker := threading.Thread(target=walk)).start()
while walker.is_alive():
    recurse(400)
print(max(walks), gc.isenabled())
