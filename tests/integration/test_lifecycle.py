"""The sampler's life: it starts cleanly, follows the trainer, and never harms or outlives it."""

import os
import signal
import time

import pytest

from tests.simgpu.simgpu import Fault
from tests.support.waiting import wait_until

FILE_LOGGER = """
    import json, multiprocessing, os, sys, time
    from itwin_profile import GPUMonitor, measure_gpu_utilization
    from itwin_profile.loggers import Logger
    from scripted import tell, truth, wait_for_file

    class FileLogger(Logger):
        def log(self, item, identifier, kind="metric", step=None, batch_idx=None, **kwargs):
            with open("logged.txt", "a") as file:
                print(identifier, step, item, file=file)
"""
UNTIL_STOPPED = f"""{FILE_LOGGER}
    import simgpu
    with GPUMonitor(FileLogger(), warmup_time=0, probing_interval=0.25, flush_timeout=4) as monitor:
        with truth(simgpu.boards()[0]):
            tell(started=True)
            wait_for_file("stop")
        stopping_at = time.monotonic()
    tell(stop_s=time.monotonic() - stopping_at)
"""


def logged(lab, key="gpu_power_W"):
    path = lab.folder / "logged.txt"
    lines = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [(int(step), float(value)) for name, step, value in lines if name == key]


def wait_for_more_samples(lab, more=2):
    count = len(logged(lab))
    wait_until(lambda: len(logged(lab)) >= count + more, "more samples")


def test_sampler_is_a_clean_daemon_and_an_unguarded_script_runs_once(lab):
    lab.gpus(watts=[200])
    result = lab.run(f"""{FILE_LOGGER}
    import psutil, torch
    print("top level")

    class Spy(FileLogger):
        def destroy_logger_context(self):
            modules = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
            facts = dict(daemon=multiprocessing.current_process().daemon, torch="torch" in sys.modules, pid=os.getpid())
            print("TOLD", json.dumps(dict(facts, script=any("train.py" in str(name) for name in modules))))

    with GPUMonitor(Spy(), warmup_time=0, probing_interval=0.2):
        tell(children=[child.pid for child in multiprocessing.active_children()])
        time.sleep(1)
    tell(left=len(psutil.Process().children()))
    """)
    told = result.told
    assert result.stdout.count("top level") == 1
    assert (told["daemon"], told["torch"], told["script"], told["left"]) == (True, False, False, 0)
    assert told["children"] == [told["pid"]]
    assert [step for step, _ in logged(lab)] == list(range(len(logged(lab))))
    assert len(logged(lab)) >= 5


def test_a_logger_class_from_the_users_module_does_not_bring_the_module_along(lab):
    lab.gpus(watts=[200])
    lab.write("mine.py", f"{FILE_LOGGER}\n    print('imported')")
    result = lab.run("""
        import time, mine
        with mine.GPUMonitor(mine.FileLogger(), warmup_time=0):
            time.sleep(1)
    """)
    assert result.stdout.count("imported") == 1
    assert logged(lab)


def test_works_from_a_notebook_cell(lab):
    lab.gpus(watts=[200])
    cell = lab.write("cell.txt", f"{FILE_LOGGER}\n    with GPUMonitor(FileLogger()): time.sleep(1)\n")
    result = lab.run(f"""
        import contextlib, io
        from scripted import tell
        output = io.StringIO()  # Like a kernel's stream, it has no descriptor.
        with contextlib.redirect_stderr(output):
            exec(compile(open({str(cell)!r}).read(), "<cell 1>", "exec"), globals())
        tell(output=output.getvalue())
    """)
    assert "GPU energy" in result.told["output"]
    assert logged(lab)


def test_switched_off_it_starts_nothing_and_imports_no_mlflow(lab):
    told = lab.run("""
        import sys, psutil, threading
        from itwin_profile import measure_gpu_utilization
        from itwin_profile.loggers import MLFlowLogger
        from scripted import tell

        class Trainer:
            measure_gpu_data, logger = "false", MLFlowLogger()

            @measure_gpu_utilization
            def train(self, value):
                return value, len(psutil.Process().children()), threading.active_count()

        tell(result=Trainer().train(7), heavy=[name for name in ("mlflow", "torch", "numpy") if name in sys.modules])
    """).told
    assert told == {"result": [7, 0, 1], "heavy": []}
    assert not lab.savedir.exists()


@pytest.mark.parametrize(
    "call",
    [
        "process = multiprocessing.Process(target=train, daemon=True); process.start(); process.join()",
        "import threading; thread = threading.Thread(target=train); thread.start(); thread.join()",
        "import threading; monitor = GPUMonitor(FileLogger()); thread = threading.Thread(target=monitor.start);"
        " thread.start(); thread.join(); time.sleep(1); monitor.stop()",
        "GPUMonitor(FileLogger()).start(); time.sleep(1)",
    ],
    ids=["daemonic process", "thread", "thread that ends first", "never stopped"],
)
def test_works_wherever_train_is_called(lab, call):
    lab.gpus(watts=[200])
    lab.run(f"""{FILE_LOGGER}
    def train():
        with GPUMonitor(FileLogger()):
            time.sleep(1)
    {call}
    """)
    assert lab.summary().complete
    assert logged(lab)[0][1] == pytest.approx(200, rel=0.05)
    assert not lab.processes()


def test_a_decorated_train_inside_another_is_measured_once(lab):
    lab.gpus(watts=[200])
    told = lab.run(f"""{FILE_LOGGER}
    class Base:
        measure_gpu_data, logger = True, FileLogger()

        @measure_gpu_utilization
        def train(self):
            time.sleep(1)
            return len(multiprocessing.active_children())

    class Child(Base):
        @measure_gpu_utilization(probing_interval=0.5)
        def train(self):
            return super().train()

    tell(samplers=Child().train())
    """).told
    assert told["samplers"] == len(lab.recording().calls) == 1
    assert len(logged(lab)) == len(dict(logged(lab))) >= 2


@pytest.mark.parametrize(
    ("ending", "exit_code", "complete"),
    [("raise", 1, True), (signal.SIGINT, -signal.SIGINT, True), (signal.SIGTERM, -signal.SIGTERM, False)],
)
def test_ending_with_forked_workers_alive(lab, ending, exit_code, complete):
    lab.gpus(watts=[200])
    trainer = lab.start(f"""{FILE_LOGGER}
    import signal, torch
    signal.signal(signal.SIGINT, signal.default_int_handler)

    @measure_gpu_utilization(warmup_time=0, probing_interval=0.25)
    def train(self):
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
        tell(started=int(next(batches)))
        wait_for_file("stop")
        raise KeyError("the user's own")

    train(type("Trainer", (), dict(logger=FileLogger())))
    """)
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
    assert ending != "raise" or trainer.stderr.rstrip().endswith('KeyError: "the user\'s own"')


def test_sampler_delivers_and_leaves_when_the_trainer_is_killed(lab):
    lab.gpus(watts=[200])
    trainer = lab.start(UNTIL_STOPPED)
    wait_for_more_samples(lab)
    trainer.popen.kill()
    wait_until(lambda: not lab.processes(), "the sampler to leave", timeout_s=4 + 2)
    summary = lab.summary()
    assert not summary.complete
    assert not summary.running
    assert logged(lab, "gpu_energy_J")[-1][1] == pytest.approx(summary.gpu_energy_J, abs=0.01)


def test_sampler_ignores_the_signals_of_a_requeue(lab):
    lab.gpus(watts=[200])
    trainer = lab.start(UNTIL_STOPPED)
    sampler = trainer.sampler()
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        sampler.send_signal(number)
    wait_for_more_samples(lab)
    assert trainer.sampler().pid == sampler.pid


@pytest.mark.parametrize("fault", [Fault.LOST, Fault.HANG, Fault.CRASH, "frozen"], ids=str)
def test_sampling_resumes_when_the_driver_does(lab, fault):
    (board,) = lab.gpus(watts=[200])
    trainer = lab.start(UNTIL_STOPPED)
    wait_for_more_samples(lab)
    if fault == "frozen":
        trainer.sampler().suspend()
    else:
        board.faults = fault
    wait_until(lambda: "itwin-profile: " in trainer.stderr, "the warning")
    wait_until(lambda: fault != Fault.LOST or lab.summary().gpus[0].gaps, "the gap")
    board.faults = Fault.NONE
    wait_for_more_samples(lab, 5)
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
    trainer = lab.start(UNTIL_STOPPED, ITWIN_PROFILE_START_TIMEOUT=2 if from_the_start else 30)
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
    result = lab.run(f"""{FILE_LOGGER}
    import threading
    from itwin_profile.loggers import LoggersCollection

    class Raises(Logger):
        def log(self, *args, **kwargs):
            raise OSError("no route")

    class Blocks(Logger):
        def log(self, *args, **kwargs):
            threading.Event().wait()

    class Foreign:  # Not one of ours, so it stays in this process.
        seen = []

        def log(self, item, identifier, kind="metric", step=None):
            self.seen.append((identifier, step))

    loggers = LoggersCollection([Raises(), Blocks(), FileLogger(), Foreign()])
    with GPUMonitor(loggers, warmup_time=0, probing_interval=0.25, flush_timeout=3):
        time.sleep(1.5)
    tell(foreign=[step for key, step in Foreign.seen if key == "gpu_power_W"])
    """)
    assert result.told["foreign"] == [step for step, _ in logged(lab)]
    assert len(logged(lab)) >= 6
    assert result.stderr.count("cannot deliver to Raises (OSError: no route)") == 1
    assert "Raises, Blocks did not get every sample" in result.stderr


@pytest.mark.parametrize("trouble", ["unwritable", "full"])
def test_samples_reach_the_loggers_when_the_disk_does_not_take_them(lab, trouble):
    lab.gpus(watts=[200])
    if trouble == "unwritable":
        lab.write("itwin-profile", "a file, where the folder should be")
    result = lab.run(
        f"""
        import resource, signal, time
        from itwin_profile import GPUMonitor
        from scripted import tell

        class Collects:
            seen = []

            def log(self, item, identifier, kind="metric", step=None):
                self.seen += [step] * (identifier == "gpu_power_W")

        if {trouble == "full"}:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        with GPUMonitor(Collects(), warmup_time=0, probing_interval=0.1) as monitor:
            time.sleep(2.5)
        tell(steps=Collects.seen, energy_J=monitor.summary.gpu_energy_J)
    """,
        TMPDIR=lab.folder,
    )
    assert result.told["steps"] == list(range(len(result.told["steps"])))
    assert len(result.told["steps"]) >= 24
    assert result.stderr.count("cannot write the recording") == 1
    assert trouble == "full" or result.told["energy_J"] == pytest.approx(500, rel=0.1)


def test_a_step_of_the_wall_clock_changes_nothing(lab):
    lab.gpus(watts=[200])
    lab.write(
        "clock/sitecustomize.py",
        """
        import os, time
        true_time = time.time
        time.time = lambda: true_time() - 3600 * os.path.exists("stepped")
        """,
    )
    trainer = lab.start(UNTIL_STOPPED, PYTHONPATH=f"{lab.folder / 'clock'}:{lab.env['PYTHONPATH']}")
    wait_for_more_samples(lab)
    lab.write("stepped", "")
    wait_for_more_samples(lab, 6)
    lab.write("stop", "")
    told, summary = trainer.finish().told, lab.summary()
    assert summary.duration_s == pytest.approx(told["true_s"], abs=0.1)
    assert summary.gpu_energy_J == pytest.approx(told["true_J"], rel=0.03)
    assert summary.started_at > time.time() - 600
    assert [step for step, _ in logged(lab)] == list(range(len(logged(lab))))


def test_the_body_runs_as_the_target_of_a_callers_own_process(lab):
    lab.gpus(2, watts=[100, 300])
    lab.run(f"""{FILE_LOGGER}
    from itwin_profile import profile_gpu_utilization
    with multiprocessing.Manager() as manager:
        flag = manager.Value("b", False)
        arguments = (flag, 1, 0, FileLogger(), None, None, 0.25, 0)
        process = multiprocessing.Process(target=profile_gpu_utilization, args=arguments)
        process.start()
        wait_for_file("logged.txt")
        time.sleep(1)
        flag.value = True
        process.join()
    sys.exit(process.exitcode)
    """)
    assert logged(lab)[1][1] == pytest.approx(300, rel=0.1)
    assert lab.summary().complete


def test_without_a_gpu_one_line_says_why_and_the_host_is_still_logged(lab):
    result = lab.run(f"""{FILE_LOGGER}
    with GPUMonitor(FileLogger(), warmup_time=0, probing_interval=0.5):
        end = time.process_time() + 1
        while time.process_time() < end: pass
    """)
    assert result.stderr.count("no GPU found (") == 1
    assert result.stdout == ""
    assert max(value for _, value in logged(lab, "cpu_utilization_percent")) > 5
    assert logged(lab, "host_memory_used_MiB")
    assert not logged(lab) + logged(lab, "gpu_energy_J")
    summary = lab.summary()
    assert (summary.gpus, summary.gpu_energy_J, summary.simulated, summary.idle) == ([], None, False, [])
    assert summary.time_spent[0].cause == "top-level code"
