"""In every process, whatever opens, makes or lists something in the folder `hangs` never returns."""

import sys
import time


def hang(event, arguments):
    if event in ("open", "os.mkdir", "os.listdir", "os.scandir") and "/hangs" in str(arguments[0]):
        time.sleep(1000)


sys.addaudithook(hang)
