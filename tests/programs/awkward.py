"""Programs that could notice a profiler. `awkward.py CASE ENTRY` prints the same whichever entry point measures it."""

import sys

CASE, ENTRY = sys.argv[1:3] if len(sys.argv) > 2 else ("", "")
if CASE == "green_threads":
    from gevent import monkey

    monkey.patch_all()

import multiprocessing  # noqa: E402
import os  # noqa: E402
import random  # noqa: E402
import signal  # noqa: E402
import subprocess  # noqa: E402
import tempfile  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
from dataclasses import dataclass  # noqa: E402


@dataclass
class Own:
    value: tuple


def identify(_):
    return Own(multiprocessing.current_process()._identity)


def pools():
    multiprocessing.set_start_method("forkserver")
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(identify, [0]))


def joins_everything():
    multiprocessing.Process(target=time.sleep, args=(0.1,)).start()
    threading.Thread(target=time.sleep, args=(0.1,)).start()
    print([each.name for each in (*multiprocessing.active_children(), *threading.enumerate())])
    for each in [*multiprocessing.active_children(), *threading.enumerate()[1:]]:
        each.join()
    children = {os.fork() or os._exit(code) for code in (1, 2)}
    try:
        while True:
            children.remove(os.wait()[0])
    except ChildProcessError:
        print("all have ended", children)


def own_modules():
    import secrets
    import statistics

    print(statistics.WHOSE, secrets.WHOSE, os.path.basename(sys.path[0]))


def green_threads():
    import gevent

    print([each.value for each in gevent.joinall([gevent.spawn(lambda: time.sleep(1.5) or 7)])], flush=True)
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []), subprocess.run(["true"]).returncode, flush=True)
    if ENTRY == "bare":
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)


def seeds():
    random.seed(1)
    time.sleep(1.5)
    print(random.random(), signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGCHLD))
    print(subprocess.run(["sh", "-c", "grep SigBlk /proc/self/status; ls /proc/self/fd"], capture_output=True).stdout)


def recurses():
    def down(depth):
        return time.sleep(1) or 0 if not depth else 1 + down(depth - 1)

    sys.setrecursionlimit(30_000)
    print(down(20_000 if sys.version_info >= (3, 11) else 5000))


def loses_its_folder():
    time.sleep(0.5)
    print("trained")


def leaves_at_once():
    print("trained", flush=True)
    time.sleep(1.5)
    os._exit(5)


def catches_an_exit():
    try:
        sys.exit(4)
    except SystemExit as request:
        print(request.code)


def case():
    time.sleep(3.5)  # The counter moves every 0.1 s, so it cannot give a shorter job's power to 5%.
    globals()[CASE]()


if __name__ == "__main__":
    if CASE == "loses_its_folder":
        os.chdir(folder := tempfile.mkdtemp(dir="."))
        os.rmdir(os.path.join("..", os.path.basename(folder)))
    if ENTRY == "decorator":
        from itwin_profile import measure_gpu_utilization

        measure_gpu_utilization(case)()
    elif ENTRY == "monitor":
        from itwin_profile import GPUMonitor

        with GPUMonitor(on_collect=lambda statistics: None):
            case()
    else:
        case()
