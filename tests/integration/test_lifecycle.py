"""The sampler's life: it starts cleanly, follows the trainer, and never harms or outlives it."""

import os
import signal
import time

import pytest

from tests.simgpu.simgpu import Fault
from tests.support.lab import PROGRAMS
from tests.support.waiting import wait_until

UNTIL_STOPPED = "lifecycle/until_stopped.py"


def logged(lab, key="gpu_power_W"):
    path = lab.folder / "logged.txt"
    lines = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [(int(step), float(value)) for name, step, value in lines if name == key]


def wait_for_more_samples(lab, more=2):
    count = len(logged(lab))
    wait_until(lambda: len(logged(lab)) >= count + more, "more samples")


def test_sampler_is_a_clean_daemon_and_an_unguarded_script_runs_once(lab):
    lab.gpus(watts=[200])
    result = lab.run_program("lifecycle/unguarded.py")
    told = result.told
    assert result.stdout.count("top level") == 1
    assert (told["daemon"], told["torch"], told["script"], told["left"]) == (True, False, False, 0)
    assert (told["children"], told["listed"]) == ([told["pid"]], [])
    assert [step for step, _ in logged(lab)] == list(range(len(logged(lab))))
    assert len(logged(lab)) >= 5


def test_a_logger_class_from_the_users_module_does_not_bring_the_module_along(lab):
    lab.gpus(watts=[200])
    result = lab.run_program("lifecycle/logger_from_a_module.py")
    assert result.stdout.count("imported") == 1
    assert logged(lab)


def test_works_from_a_notebook_cell(lab):
    lab.gpus(watts=[200])
    result = lab.run_program("lifecycle/notebook.py")
    assert "GPU energy" in result.told["output"]
    assert logged(lab)


def test_switched_off_it_starts_nothing_and_imports_no_mlflow(lab):
    told = lab.run_program("lifecycle/switched_off.py").told
    assert told == {"result": [7, 0, 1], "heavy": []}
    assert not lab.savedir.exists()


@pytest.mark.parametrize("call", ["daemonic process", "thread", "thread that ends first", "never stopped"])
def test_works_wherever_train_is_called(lab, call):
    lab.gpus(watts=[200])
    lab.run_program("lifecycle/called_from.py", call)
    assert lab.summary().complete
    assert logged(lab)[0][1] == pytest.approx(200, rel=0.05)
    assert not lab.processes()


def test_a_decorated_train_inside_another_is_measured_once(lab):
    lab.gpus(watts=[200])
    told = lab.run_program("lifecycle/nested.py").told
    assert told["samplers"] == len(lab.recording().calls) == 1
    assert len(logged(lab)) == len(dict(logged(lab))) >= 2


@pytest.mark.parametrize(
    ("ending", "exit_code", "complete"),
    [("raise", 1, True), (signal.SIGINT, -signal.SIGINT, True), (signal.SIGTERM, -signal.SIGTERM, False)],
)
def test_ending_with_forked_workers_alive(lab, ending, exit_code, complete):
    lab.gpus(watts=[200])
    trainer = lab.start_program("lifecycle/forked_workers.py")
    trainer.wait_to_be_told("started")
    wait_for_more_samples(lab)
    if ending == "raise":
        lab.write("stop", "")
    else:
        os.killpg(trainer.pid, ending)
    trainer.finish(exit_code)
    wait_until(lambda: not lab.processes(), "all processes to end")
    summary = lab.summary()
    assert summary.complete == complete
    assert logged(lab, "gpu_energy_J")[-1][1] == pytest.approx(summary.gpu_energy_J, abs=0.01)
    own_lines = [line for line in trainer.stderr.splitlines() if not line.startswith("itwin-profile: ")]
    assert ending != "raise" or own_lines[-1] == 'KeyError: "the user\'s own"'


def test_sampler_delivers_and_leaves_when_the_trainer_is_killed(lab):
    lab.gpus(watts=[200])
    trainer = lab.start_program(UNTIL_STOPPED)
    wait_for_more_samples(lab)
    trainer.popen.kill()
    wait_until(lambda: not lab.processes(), "the sampler to leave", timeout_s=4 + 2)
    summary = lab.summary()
    assert not summary.complete
    assert not summary.running
    assert logged(lab, "gpu_energy_J")[-1][1] == pytest.approx(summary.gpu_energy_J, abs=0.01)


def test_sampler_ignores_the_signals_of_a_requeue(lab):
    lab.gpus(watts=[200])
    trainer = lab.start_program(UNTIL_STOPPED)
    sampler = trainer.sampler()
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        sampler.send_signal(number)
    wait_for_more_samples(lab)
    assert trainer.sampler().pid == sampler.pid


@pytest.mark.parametrize("fault", [Fault.LOST, Fault.HANG, Fault.CRASH, "frozen"], ids=str)
def test_sampling_resumes_when_the_driver_does(lab, fault):
    (board,) = lab.gpus(watts=[200])
    trainer = lab.start_program(UNTIL_STOPPED)
    wait_for_more_samples(lab)
    if fault == "frozen":
        trainer.sampler().suspend()
    else:
        board.faults = fault
    wait_until(lambda: "itwin-profile: " in trainer.stderr, "the warning")
    wait_until(lambda: fault != Fault.LOST or lab.summary().gpus[0].gaps, "the gap")
    board.faults = Fault.NONE
    wait_for_more_samples(lab, 5)
    wait_until(lambda: lab.recorded_s() >= 6, "a job long enough for its bound")
    lab.write("stop", "")
    true_J = trainer.finish().told["true_J"]
    summary = lab.summary()
    assert summary.complete
    assert summary.gpus[0].gaps
    assert summary.gpu_energy_J == pytest.approx(true_J, rel=0.03)  # The counter bridges the gap.
    assert len(logged(lab)) == len(dict(logged(lab)))
    assert all(watts > 100 for _, watts in logged(lab))
    assert "Traceback" not in trainer.stderr


@pytest.mark.parametrize("fault", [Fault.HANG, Fault.CRASH, Fault.LOST], ids=str)
@pytest.mark.parametrize("from_the_start", [True, False])
def test_train_returns_although_the_driver_never_recovers(lab, fault, from_the_start):
    (board,) = lab.gpus(watts=[200])
    board.faults = fault if from_the_start else Fault.NONE
    trainer = lab.start_program(UNTIL_STOPPED, ITWIN_PROFILE_START_TIMEOUT=2 if from_the_start else 30)
    trainer.wait_to_be_told("started")
    if not from_the_start:
        wait_for_more_samples(lab)
    board.faults = fault
    lab.write("stop", "")
    assert trainer.finish().told["stop_s"] < 4 + 2
    summary = lab.summary()
    assert summary.complete
    assert (summary.gpu_energy_J is None) == from_the_start
    assert not lab.processes()


def test_a_logger_that_raises_or_blocks_leaves_the_others_alone(lab):
    lab.gpus(watts=[200])
    result = lab.run_program("lifecycle/bad_loggers.py")
    assert result.told["foreign"] == [step for step, _ in logged(lab)]
    assert len(logged(lab)) >= 6
    assert result.stderr.count("cannot deliver to Raises (OSError: no route)") == 1
    assert "Blocks did not get every sample" in result.stderr


@pytest.mark.parametrize("trouble", ["unwritable", "full"])
def test_samples_reach_the_loggers_when_the_disk_does_not_take_them(lab, trouble):
    lab.gpus(watts=[200])
    if trouble == "unwritable":
        lab.write("itwin-profile", "a file, where the folder should be")
    result = lab.run_program("lifecycle/bad_disk.py", trouble, TMPDIR=lab.folder)
    assert result.told["steps"] == list(range(len(result.told["steps"])))
    assert len(result.told["steps"]) >= 24
    assert result.stderr.count("cannot write the recording") == 1
    assert trouble == "full" or result.told["energy_J"] == pytest.approx(500, rel=0.1)


def test_a_step_of_the_wall_clock_changes_nothing(lab):
    lab.gpus(watts=[200])
    trainer = lab.start_program(
        UNTIL_STOPPED, PYTHONPATH=f"{PROGRAMS / 'lifecycle/stepped_clock'}:{lab.env['PYTHONPATH']}"
    )
    wait_for_more_samples(lab)
    lab.write("stepped", "")
    wait_for_more_samples(lab, 6)
    wait_until(lambda: lab.recorded_s() >= 6, "a job long enough for its bound")
    lab.write("stop", "")
    told, summary = trainer.finish().told, lab.summary()
    assert summary.duration_s == pytest.approx(told["true_s"], abs=0.1)
    assert summary.gpu_energy_J == pytest.approx(told["true_J"], rel=0.03)
    assert summary.started_at > time.time() - 600
    assert [step for step, _ in logged(lab)] == list(range(len(logged(lab))))


def test_the_body_runs_as_the_target_of_a_callers_own_process(lab):
    lab.gpus(2, watts=[100, 300])
    lab.run_program("lifecycle/own_process.py")
    assert logged(lab)[1][1] == pytest.approx(300, rel=0.1)
    assert lab.summary().complete


def test_without_a_gpu_one_line_says_why_and_the_host_is_still_logged(lab):
    result = lab.run_program("lifecycle/burns_cpu.py")
    assert result.stderr.count("no GPU found (") == 1
    assert result.stdout == ""
    assert max(value for _, value in logged(lab, "cpu_utilization_percent")) > 5
    assert logged(lab, "host_memory_used_MiB")
    assert not logged(lab) + logged(lab, "gpu_energy_J")
    summary = lab.summary()
    assert (summary.gpus, summary.gpu_energy_J, summary.simulated, summary.idle) == ([], None, False, [])
    assert summary.time_spent[0].cause == "top-level code"


def test_walking_the_training_threads_stack_cannot_crash_it(lab):
    depth, collects = lab.run_program("lifecycle/walked_while_collecting.py").stdout.split()
    assert (int(depth) > 100, collects) == (True, "True")


@pytest.mark.parametrize("lacking", ["threads", "disk"])
def test_training_ends_well_with_no_threads_or_a_savedir_that_hangs(lab, lacking):
    lab.gpus()
    path = f"{PROGRAMS / 'lifecycle/hanging_disk'}:{lab.env['PYTHONPATH']}"
    result = lab.run_program("lifecycle/no_resources.py", lacking, PYTHONPATH=path)
    assert result.stdout.endswith("trained\n")
    assert "itwin-profile: " in result.stderr and "Traceback" not in result.stderr


def test_an_exception_from_a_signal_handler_is_never_lost(lab):
    assert lab.run_program("lifecycle/raises_in_a_handler.py").told == {"lost": 0}


def test_under_slurm_terminating_a_fresh_fork_ends_only_that_child(lab):
    told = lab.run_program("lifecycle/terminates_fresh_forks.py", SLURM_JOB_ID=7).told
    assert told == {"exit_codes": [-signal.SIGTERM], "blocked": []}


def test_a_measurement_that_ends_early_says_so_in_its_coverage(lab):
    lab.gpus(watts=[200])
    assert "monitoring has stopped" in lab.run_program("lifecycle/failing_supervisor.py").stderr
    summary = lab.summary()
    assert summary.duration_s >= 8
    assert summary.gpu_energy_coverage < 0.6
