"""A program in the shape that SHAPE names, as `support/drawn_programs.py` draws it. ENTRY says what measures it."""

import atexit
import contextlib
import io
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import simgpu

SHAPE = SimpleNamespace(**json.loads(os.environ["SHAPE"]))
ENTRY = os.environ["ENTRY"]
FILES = Path(os.environ["ITWIN_TEST_LAB"], "files")


def say(*words):
    print(*words, flush=True)


def measured(function):
    if ENTRY not in ("decorator", "monitor"):
        return function()
    import itwin_profile

    if ENTRY == "decorator":
        return itwin_profile.measure_gpu_utilization(function)()
    with itwin_profile.GPUMonitor():
        return function()


def work():
    board = simgpu.boards()[SHAPE.gpu]
    board.pid, board.memory_used = os.getpid(), 8 << 30
    optimizer = None
    if SHAPE.has_optimizer:
        import torch

        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    time.sleep(0.3)
    for _ in range(10):
        board.work(SHAPE.work_s / 10, SHAPE.watts)
        if optimizer:
            optimizer.step()
    time.sleep(0.3)
    board.pid = 0
    say("trained")


def train():
    """What nobody waits for is measured where it runs."""
    return work() if SHAPE.is_joined else measured(work)


# Where it trains


def on_a_thread():
    (thread := threading.Thread(target=train)).start()
    if SHAPE.is_joined:
        thread.join()


def in_a_process():
    (process := multiprocessing.get_context(SHAPE.start_method).Process(target=train)).start()
    if SHAPE.is_joined:
        process.join()


def in_a_pool():
    with multiprocessing.get_context(SHAPE.start_method).Pool(2) as pool:
        pool.apply(train)


def in_a_process_executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context(SHAPE.start_method)) as executor:
        executor.submit(train).result()


def in_a_thread_executor():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(train).result()


def in_a_fork():
    if not (pid := os.fork()):
        train()
        os._exit(0)
    os.waitpid(pid, 0)


def in_a_subprocess():
    subprocess.run([sys.executable, __file__, "only-train"], check=True)


# Its habits


def raises_in_a_handler():
    def interrupt(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(5):
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while True:
                json.loads(json.dumps([[number] for number in range(500)]))
    say("interrupted")


def blocks_a_signal():
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.2)
    say(signal.sigwait([signal.SIGUSR1]).name)


def handles_sigterm():
    signal.signal(signal.SIGTERM, lambda number, frame: say("asked to stop"))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def closes_descriptors():
    os.closerange(3, 256)
    files = [(FILES / f"log-{number}").open("w") for number in range(8)]
    time.sleep(1.3)
    for file in files:
        with file:
            file.write("mine")


def counts_descriptors():
    numbers = []
    for _ in range(5):  # A thread of ours may have a file open for a moment.
        time.sleep(0.05)
        with open(os.devnull) as file:
            numbers.append(file.fileno())
    say("descriptor", min(numbers))


def waits_for_any_child():
    os.posix_spawnp("true", ["true"], os.environ)
    with contextlib.suppress(ChildProcessError):
        while True:
            say("status", os.wait()[1])


def waits_for_its_group():
    child = subprocess.Popen(["sleep", "0.3"], start_new_session=True)
    try:
        os.waitpid(0, 0)
    except ChildProcessError:
        say("none in its group")
    child.wait()


def joins_all_threads():
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()


def logs_everything():
    logging.basicConfig(level=logging.DEBUG, stream=io.StringIO())


def changes_folder():
    os.chdir(FILES)


def saves_at_exit():
    atexit.register((FILES / "checkpoint").write_text, "saved")


def cannot_write_errors():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)


def replaces_its_output():
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115


def has_a_strict_umask():
    os.umask(0o077)


# How it uses MLflow


@contextlib.contextmanager
def tracking():
    if SHAPE.mlflow == "none":
        yield
        return
    import mlflow

    if SHAPE.mlflow == "client":
        client = mlflow.MlflowClient()
        experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
        run_id = client.create_run(experiment.experiment_id, run_name="mine").info.run_id
        yield
        client.log_param(run_id, "strategy", "mine")
        client.set_terminated(run_id)
        return
    if SHAPE.mlflow == "after another":
        with mlflow.start_run(run_name="mine-first"):
            mlflow.log_metric("loss", 2.0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mlflow.start_run(run_name="mine"))
        if SHAPE.mlflow == "nested":
            stack.enter_context(mlflow.start_run(run_name="mine-inner", nested=True))
        yield
        mlflow.log_param("strategy", "mine")
        mlflow.log_metric("loss", 1.0)


# How it ends


def end():
    if SHAPE.ending == "raises":
        raise ValueError("its own")
    if SHAPE.ending == "interrupted":
        raise KeyboardInterrupt
    if SHAPE.ending == "sys.exit":
        sys.exit(SHAPE.status)
    if SHAPE.ending == "SystemExit":
        raise SystemExit(SHAPE.status)
    if SHAPE.ending.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[SHAPE.ending])
        time.sleep(60)


def main():
    for habit in SHAPE.habits:
        globals()[habit]()
    with tracking():
        globals()[SHAPE.place]()
    end()


if __name__ == "__main__":
    if sys.argv[1:] == ["only-train"]:
        train()
    elif SHAPE.replaces_itself and sys.argv[-1] != "again":
        time.sleep(0.5)
        os.execv(sys.executable, [sys.executable, __file__, "again"])
    else:
        measured(main) if SHAPE.is_joined else main()
        if SHAPE.is_joined and SHAPE.place == "train":
            multiprocessing.set_start_method("spawn")
        if SHAPE.ending == "os._exit":
            os._exit(SHAPE.status)
