"""What we do in the user's process leaves the program as it is. `test_drawn_programs.py` combines more of that."""

import socket
import stat
import sys

import psutil
import pytest

from tests.support.lab import PROGRAMS
from tests.support.waiting import wait_until

CASES = (
    *("leaves_nothing_behind", "compiles_its_marks", "dumps_on_sigterm", "joins_threads_after_a_warning"),
    *("has_no_free_descriptor", "waits_without_limit", "has_odd_arguments", "is_being_debugged"),
    *("hears_from_a_stranger", "cannot_start_a_sampler_once"),
)
BUSY = "import os, simgpu\nboard = simgpu.boards()[{gpu}]\nboard.pid = os.getpid()\nboard.work({seconds})\n"


@pytest.mark.parametrize("case", CASES)
def test_a_program_is_not_harmed(lab, case):
    lab.gpus(watts=[200])
    result = lab.run_program("guest.py", case, ITWIN_PROFILE_START_TIMEOUT=60)
    assert result.stdout == "True\n"
    assert "Traceback" not in result.stderr and "Exception ignored" not in result.stderr


def test_the_scripts_exit_handlers_come_before_ours(lab):
    said = lab.cli("run", "--offline", PROGRAMS / "guest.py", "saves_at_exit").stderr
    assert said.index("saved") < said.index("recorded in")


def test_many_calls_share_one_sampler_and_each_is_delivered(lab, store):
    lab.gpus(watts=[200])
    patient = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150}
    assert lab.run_program("guest.py", "makes_many_calls", **patient).told == {"samplers": 1}
    assert [(run.info.status, run.data.metrics["gpu_energy_J"] > 0) for run in store.workers()] == [
        ("FINISHED", True)
    ] * 3
    assert not lab.processes()


def test_a_script_keeps_the_python_that_its_first_line_names(lab):
    python = lab.write("other/python", "#!/bin/sh\necho other")
    script = lab.write("train.py", f"#!{python}\nprint('ours')")
    for path in (python, script):
        path.chmod(0o755)
    assert lab.cli("run", "--offline", "./train.py").stdout == "other\n"


def test_an_argument_that_names_us_does_not_make_a_script_our_helper(lab):
    lab.gpus()
    lab.write("train.py", BUSY.format(gpu=0, seconds=1))
    lab.cli("run", "--offline", "--", sys.executable, "train.py", "--out", "itwin-profile-runs")
    assert lab.summary().strategy == "non-distributed"


def test_a_launchers_child_has_its_own_lines(lab):
    lab.gpus()
    lab.write("train.py", "import time\ntime.sleep(6)")
    lab.write("launch.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])")
    lab.cli("run", "--offline", "launch.py")
    (rank,) = lab.summary().ranks
    assert rank.idle[0].location == "train.py:2"


def test_a_rank_that_raises_system_exit_has_failed(lab):
    lab.write("train.py", "import time\ntime.sleep(1)\nraise SystemExit(1)")
    lab.cli("run", "--offline", "--", sys.executable, "train.py", exit_code=1)
    assert [rank.outcome for rank in lab.summary().ranks] == ["raised"]


def test_a_monitor_around_children_has_all_their_gpus(lab):
    lab.gpus(2)
    for gpu in range(2):
        lab.write(f"child{gpu}.py", BUSY.format(gpu=gpu, seconds=3))
    children = "[subprocess.Popen([sys.executable, f'child{gpu}.py']) for gpu in range(2)]"
    lab.run(f"import subprocess, sys, itwin_profile\nwith itwin_profile.GPUMonitor(): [c.wait() for c in {children}]")
    assert [gpu.energy_J > 1700 for gpu in lab.summary().gpus] == [True, True]


@pytest.mark.parametrize(("is_private", "mode"), [("true", 0o700), ("false", 0o755)])
def test_a_recording_is_private_unless_asked(lab, is_private, mode):
    source = "import os, itwin_profile\nos.umask(0o022)\nwith itwin_profile.GPUMonitor(job_id='job'): pass"
    lab.run(source, ITWIN_PROFILE_PRIVATE_RECORDING=is_private)
    assert stat.S_IMODE((lab.savedir / "job").stat().st_mode) == mode


def test_ranks_on_one_machine_meet_on_loopback(lab):
    lab.write("train.py", "from scripted import *\ntell(is_up=True)\nwait_for_file('end')")
    run = lab.spawn(sys.executable, "-m", "itwin_profile", "run", "--offline", "--nproc-per-node", 1, "train.py")
    run.wait_to_be_told("is_up")
    sockets = [found for process in psutil.Process(run.pid).children() for found in process.net_connections()]
    assert {(found.family, found.laddr.ip) for found in sockets if found.status == "LISTEN"} == {
        (socket.AF_INET, "127.0.0.1")
    }
    lab.write("end", "")
    run.finish()
    wait_until(lambda: not lab.processes(), "every helper to end")
