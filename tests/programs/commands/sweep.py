"""Opens MLflow runs as its first argument says. Each trial draws its own power, and tells its true energy."""

import os
import sys
import threading
import time

import mlflow
import simgpu
from scripted import tell

from itwin_profile import GPUMonitor

board, seconds = simgpu.boards()[0], float(os.environ.get("SECONDS_OF_TRAINING", 3.3))
mlflow.set_experiment(os.environ["EXPERIMENT"])


def work(name, watts):
    start = time.monotonic()
    board.work(seconds, watts)
    tell(**{name: board.joules_at(time.monotonic()) - board.joules_at(start)})


def trial(number, nested=False):
    with mlflow.start_run(run_name=f"trial-{number}", nested=nested):
        work(f"trial-{number}", 200 + 200 * number)


match sys.argv[1]:
    case "in turn":
        for number in range(3):
            trial(number)
    case "nested":
        with mlflow.start_run(run_name="study"):
            for number in range(3):
                trial(number, nested=True)
    case "monitors":
        with GPUMonitor([]):
            for number in range(3):
                with mlflow.start_run(run_name=f"trial-{number}"), GPUMonitor():
                    work(f"trial-{number}", 200 + 200 * number)
    case "threads":

        def sleep_in_run(number):
            with mlflow.start_run(run_name=f"trial-{number}"):
                time.sleep(seconds)

        for thread in [threading.Thread(target=sleep_in_run, args=(number,)) for number in range(2)]:
            thread.start()
        time.sleep(seconds + 1)
    case number:
        trial(int(number))
