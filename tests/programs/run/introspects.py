"""Prints all that could tell it how it was started, and ends as its last argument says."""

import atexit
import os
import pickle
import signal
import sys

import neighbour  # noqa: F401

import __main__


class Own: ...


print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0], sorted(globals()))
print(vars(__main__) is globals(), sys.stdin.read(), os.environ["PYTHONPATH"])
print([signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)])
print([name for name in ("torch", "mlflow", "typer", "numpy") if name in sys.modules], flush=True)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
match sys.argv[-1]:
    case "exception":
        raise ZeroDivisionError
    case "interrupt":
        os.kill(os.getpid(), signal.SIGINT)
        signal.pause()
    case "message":
        sys.exit("no data")
    case "exit code":
        sys.exit(7)
