"""One bursty job under one tool: python -m benchmarks.job TOOL SECONDS SEED"""

import os
import random
import sys
import time
from contextlib import suppress

import psutil
import simgpu
from scripted import tell

from benchmarks.tools import TOOLS

STARTED_BY_S = 10.0  # Every tool has finished starting by then.
STEADY_S = 100.0  # A long job is judged by its end.


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_s():
    """Of every thread of this process and its children, from the scheduler's nanosecond counts."""
    total_ns = 0
    for process in family():
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                with open(f"/proc/{process.pid}/task/{thread}/schedstat") as file:
                    total_ns += int(file.read().split()[0])
    return total_ns / 1e9 - time.thread_time()  # less the job's own thread


def memory_MB():
    return sum(process.memory_full_info().pss for process in family()) / 1e6


def main(name, seconds, seed):
    board, lengths, seen = simgpu.boards()[0], random.Random(seed), {}
    busy_W = 0.85 * board.limit_watts

    def work():
        start = time.monotonic()
        tell(started=True)
        steady = None
        while (elapsed_s := time.monotonic() - start) < seconds:
            if steady is None and elapsed_s > max(STARTED_BY_S, seconds - STEADY_S):
                steady = (cpu_s(), time.monotonic())
                tell(steady_from=time.monotonic())
            time.sleep(lengths.uniform(0.1, 0.5))
            board.work(lengths.uniform(0.1, 0.7), busy_W)
        if steady:
            board.launch(0.3, busy_W)  # Hides the time that these readings take.
            seen.update(
                cpu_percent=100 * (cpu_s() - steady[0]) / (time.monotonic() - steady[1]), steady_to=time.monotonic()
            )
            seen.update(cpu_s=cpu_s() - cpu_before_s, memory_MB=memory_MB() - memory_before_MB)
            board.synchronize()
        end = time.monotonic()
        seen.update(work_s=end - start, true_J=board.joules_at(end) - board.joules_at(start))

    tool = TOOLS[name](work)
    call = next(tool)
    cpu_before_s, memory_before_MB, called_at = cpu_s(), memory_MB(), time.monotonic()
    call()
    tell(added_s=time.monotonic() - called_at - seen["work_s"], **seen)
    tell(energy_J=next(tool), exiting_at=time.monotonic())


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
