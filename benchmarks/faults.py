"""What each tool does when the driver crashes or hangs, the tracker is down, or the trainer is killed."""

import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from benchmarks.bench import new_lab, print_table, start_job
from tests.simgpu.simgpu import Fault
from tests.support.soak import soak
from tests.support.trackers import Tracker

TOOLS = ("itwin_profile", "itwinai", "mlflow_system_metrics", "zeus", "codecarbon", "nvitop")
JOB_S, FAULT_AT_S, JOIN_TIMEOUT_S = 9, 7, 25
FAULTS = ("driver crashes", "driver hangs", "tracker is down", "trainer is killed")


def observe(root, server, tool, fault):
    with new_lab(root, server) as lab:
        (board,) = lab.gpus()
        job = start_job(lab, tool, JOB_S)
        job.wait_to_be_told("started")
        time.sleep(FAULT_AT_S)
        if fault == "trainer is killed":
            job.popen.kill()
            time.sleep(JOIN_TIMEOUT_S / 2)
            return f"{len(lab.processes())} processes left"
        board.faults = {"driver crashes": Fault.CRASH, "driver hangs": Fault.HANG}.get(fault, Fault.NONE)
        lab.proxy.fault = "503" if fault == "tracker is down" else None
        deadline = time.monotonic() + JOB_S - FAULT_AT_S + JOIN_TIMEOUT_S
        while "added_s" not in job.told and job.popen.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        if "added_s" not in job.told:
            code = job.popen.poll()
            return (
                f"call still blocked after {JOIN_TIMEOUT_S} s" if code is None else f"training dies (exit code {code})"
            )
        lab.proxy.fault = None
        with suppress(subprocess.TimeoutExpired):
            job.popen.wait(JOIN_TIMEOUT_S)
        return f"returns, {job.told['added_s']:.0f} s late" + ("; then cannot exit" if job.popen.poll() is None else "")


def run(root, server, repeats):
    with ThreadPoolExecutor(len(FAULTS)) as pool:
        rows = [
            [tool, *pool.map(lambda fault, tool=tool: observe(root, server, tool, fault), FAULTS)] for tool in TOOLS
        ]
    print_table(["", *FAULTS], rows)


def long_soak(root, server, repeats, jobs=10, faults=50):
    """The jobs mostly sleep, so they run at once."""

    def one(seed):
        with new_lab(root, server) as lab:
            lab.env["EXPERIMENT"] = f"soak-{seed}"
            return soak(lab, lab.proxy, Tracker(server.uri, f"soak-{seed}"), faults, seed)

    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(one, range(jobs)))
    counts = sum((Counter(each) for each, _ in results), Counter())
    counts["coverage"] /= jobs
    print_table(["", f"{jobs} jobs, {jobs * faults} faults"], counts.items())
    print("Wrong:", [each for _, wrong in results for each in wrong] or "nothing", "\n")
