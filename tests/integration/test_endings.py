"""Real jobs that die or hang. `benchmarks/endings.py` draws a hundred of them."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.endings import WAYS, Planted
from tests.support.waiting import wait_until

GROWS = """
    import time, itwin_profile
    kept = []
    while True:
        kept.append(b"1" * (4 << 20))
        time.sleep(0.1)
        itwin_profile.step()
"""


def check(planted, summary):
    ending = summary.ending
    assert (ending.kind, ending.rank, ending.location) == planted.truth, ending
    assert ending.kind == "hang" or ending.signal == WAYS[planted.way][1]
    assert ending.lost_gpu_hours > 0
    assert not {"host_bound", "waiting"} & {found.kind for found in summary.findings if "last step" in found.evidence}


@pytest.mark.parametrize(
    "planted",
    [Planted("has an Xid error"), Planted("is killed", 2, 1), Planted("holds the interpreter lock", 2, 1)],
    ids=lambda planted: planted.way,
)
def test_the_cause_leads_the_closing_lines(lab, planted):
    process, summary = planted.run(lab)
    check(planted, summary)
    assert f"{summary.ending.title} {summary.ending.message}" in process.stderr


def test_the_sampler_tells_the_ending_of_a_script_that_is_killed(lab):
    lab.gpus()
    script = lab.write("train.py", "import os, time; time.sleep(1); os.kill(os.getpid(), 9)")
    process = lab.cli("run", "--offline", script, exit_code=-signal.SIGKILL)
    wait_until(lambda: "Details:" in process.stderr, "the closing lines")
    assert "it was ended by SIGKILL" in process.stderr
    assert json.loads(lab.cli("list", "--json").stdout)["jobs"][0]["script"] == f"{lab.folder.name}/train.py"


@pytest.mark.long
@pytest.mark.parametrize("seed", range(len(WAYS)))
def test_a_drawn_ending_on_cuda(lab, seed):
    planted = Planted.draw(seed)
    check(planted, planted.run(lab, on_cuda=True)[1])


def test_a_job_that_is_killed_whole_is_repaired_by_the_command_that_summary_names(lab, store):
    lab.gpus(watts=[200])
    lab.spawn("itwin-profile", "run", lab.write("train.py", GROWS.replace("4 << 20", "1")))
    wait_until(lambda: lab.recorded_s() > 3 and lab.recording().calls[0].last("tracker"), "training")
    processes = lab.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)
    wait_until(lambda: not lab.summary().running, "its death")
    shown = lab.cli("summary")
    assert "left no word of why" in shown.stdout
    assert "itwin-profile sync" in shown.stderr
    lab.cli("sync")
    run = store.job()
    assert (run.info.status, run.data.tags["job_ending"]) == ("KILLED", "unknown")
    assert run.data.tags["gpu_verdict"].startswith("The job was killed.")
    assert run.data.metrics["job_mean_gpu_utilization_percent"] == pytest.approx(80, abs=1)


@pytest.fixture
def memory_group():
    """The file that takes the ids of the processes of a cgroup with 1,000 MiB."""
    is_v1 = Path("/sys/fs/cgroup/memory").is_dir()
    own = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    below = next((path for _, controllers, path in own if controllers == ("memory" if is_v1 else "")), "/")
    top = Path("/sys/fs/cgroup", "memory" if is_v1 else "")
    group = next(filter(Path.is_dir, (top / below.lstrip("/"), top))) / f"itwin-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(1000 << 20))
    except OSError as error:
        pytest.skip(f"cannot make a cgroup with a memory limit: {error}")
    yield group / "cgroup.procs"
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the group's processes")
    group.rmdir()


@pytest.mark.long
def test_a_cgroups_kill_is_foretold_and_named(lab, memory_group):
    lab.gpus()
    command = f"echo $$ > {memory_group} && exec itwin-profile run --offline {lab.write('train.py', GROWS)}"
    process = lab.spawn("sh", "-c", command).finish(-signal.SIGKILL)
    wait_until(lambda: not lab.summary().running, "the sampler")
    ending = lab.summary().ending
    assert (ending.kind, ending.signal) == ("host_out_of_memory", "SIGKILL")
    assert "of 1,000 MiB of host memory; it had grown steadily" in ending.message
    assert "Save a checkpoint" in process.stderr
