"""Programs that a monitor could harm. `guest.py CASE` prints what the test expects."""

import atexit
import faulthandler
import json
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
from scripted import tell

from itwin_profile import GPUMonitor, measure_gpu_utilization, phase, step


def leaves_nothing_behind():
    def state():
        return [os.wait, os.waitpid, sys.exit, sorted(os.listdir("/proc/self/fd")), psutil.Process().children()]

    before = state()
    with GPUMonitor() as monitor:
        time.sleep(0.3)
    monitor.finish()
    multiprocessing.set_start_method("spawn")
    print(state() == before or (state(), before))


def compiles_its_marks():
    import torch

    graphs = []

    @phase("outer")
    def forward(inputs):
        with phase("inner"):
            outputs = inputs * 2
        step(samples=1)
        return outputs + 1

    compiled = torch.compile(forward, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    compiled(torch.ones(1))
    with GPUMonitor():
        result = compiled(torch.ones(1))
    print(len(graphs) == 1 and result.item() == 3)


def dumps_on_sigterm():
    with open("dump", "w") as dump:
        faulthandler.register(signal.SIGTERM, dump)
        os.environ["SLURM_JOB_ID"] = "1"
        with GPUMonitor():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
    print("dumps_on_sigterm" in Path("dump").read_text())


def joins_threads_after_a_warning():
    logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
    with GPUMonitor(backend="simulated"):
        time.sleep(1.5)
        print(any(time.sleep(0.05) or threading.enumerate() == [threading.current_thread()] for _ in range(20)))


def has_no_free_descriptor():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    measure_gpu_utilization(lambda: print(True))()


def waits_without_limit():
    with GPUMonitor(finish_timeout=9999999, flush_timeout=9999999, start_timeout=9999999):
        print(True)


def has_odd_arguments():
    class Strict(dict):
        __getattr__ = dict.__getitem__

    train = measure_gpu_utilization(lambda arguments: 1)
    print(train(Strict(logger="tensorboard")) + train(Strict(lr=0.1)) == 2)


def is_being_debugged():
    import debugpy

    debugpy.listen(("127.0.0.1", 0))
    with GPUMonitor() as monitor:
        time.sleep(0.3)
    monitor.finish()
    print(monitor.summary.complete)


def hears_from_a_stranger():
    with GPUMonitor() as monitor, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stranger:
        (name,) = [own.laddr for own in psutil.Process().net_connections("unix") if "-workers-" in str(own.laddr)]
        stranger.sendto(json.dumps([["planted.py:1", "planted", 1.0]]).encode(), f"\0{name[1:]}")
        time.sleep(0.5)
    print(not any(b"planted" in path.read_bytes() for path in monitor.job_folder.glob("*/*")))


def cannot_start_a_sampler_once():
    from itwin_profile.common import processes

    def refuse(*arguments):
        processes.spawnv_passfds = spawn
        raise BlockingIOError(11, "Resource temporarily unavailable")

    spawn, processes.spawnv_passfds = processes.spawnv_passfds, refuse
    with GPUMonitor() as monitor:
        while not list(monitor.job_folder.glob("*/*.samples.bin")):
            time.sleep(0.1)
    print(monitor.summary.gpu_energy_J > 0)


def saves_at_exit():
    atexit.register(lambda: print("saved", file=sys.stderr))


def makes_many_calls():
    from itwin_profile.loggers import MLFlowLogger

    samplers = set()
    for _ in range(3):
        with GPUMonitor(MLFlowLogger()) as monitor:
            time.sleep(0.3)
            samplers |= {child.pid for child in psutil.Process().children()}
    monitor.finish()
    tell(samplers=len(samplers))


globals()[sys.argv[1]]()
