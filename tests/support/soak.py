"""A job with epochs, under seeded faults of the tracker, the driver and the sampler."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from itwin_profile.delivery.cursor import RecordingCursor
from tests.simgpu.simgpu import Fault

_TRACKER_FAULTS = ("503", "429", "reset", "lost", "delay")
_DRIVER_FAULTS = {"crash": Fault.CRASH, "hang": Fault.HANG, "GPU lost": Fault.LOST}
_SAMPLER_FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def soak(lab, proxy, tracker, faults, seed):
    """Returns counts of what happened, and a list of what went wrong."""
    (board,), draw, counts = lab.gpus(), random.Random(seed), Counter()
    trainer = lab.start_program("delivery/soak.py")
    trainer.wait_to_be_told("started")
    for _ in range(faults):
        fault = draw.choice([*_TRACKER_FAULTS, *_DRIVER_FAULTS, *_SAMPLER_FAULTS])
        counts[fault] += 1
        sampler = trainer.sampler() if fault in _SAMPLER_FAULTS else None
        proxy.fault = fault if fault in _TRACKER_FAULTS else proxy.fault if draw.random() < 0.3 else None
        board.faults = _DRIVER_FAULTS.get(fault, Fault.NONE)
        with suppress(psutil.NoSuchProcess):
            sampler and sampler.send_signal(_SAMPLER_FAULTS[fault])
            time.sleep(draw.choice([0.2, 0.5, 1, 1, 3]))  # The length of the fault.
            sampler and sampler.resume()
        board.faults = Fault.NONE
        time.sleep(draw.uniform(0, 2))
    proxy.fault = None
    lab.write("stop", "")
    return _judge(lab, tracker, trainer.finish().told, counts)


def _judge(lab, tracker, told, counts):
    true_J, (worker,), summary = told["true_J"], tracker.workers(), lab.summary()
    entries = [each for batch, _ in RecordingCursor.of_stream(lab.recording().calls[0]).batches(True) for each in batch]
    undisturbed, wrong = random.Random(0), []
    if [undisturbed.random() for _ in true_J][-1] != told["last_draw"]:
        wrong.append("the result changed")
    for key in ("gpu_power_W", "gpu_energy_J", "epoch_duration_s", "epoch_gpu_energy_J"):
        recorded = sorted((each.step, each.values[key]) for each in entries if key in getattr(each, "values", ()))
        if [(each.step, each.value) for each in tracker.history(worker, key)] != recorded:
            wrong.append(f"MLflow's {key} is not the recording's")
        counts[key] = len(recorded)
    if [each.step for each in tracker.history(worker, "epoch_duration_s")] != list(range(len(true_J))):
        wrong.append("an epoch is lost or doubled")
    for each in tracker.history(worker, "epoch_gpu_energy_J"):
        if abs(each.value / true_J[each.step] - 1) > 0.08:
            wrong.append(f"epoch {each.step} has {each.value:.0f} J for {true_J[each.step]:.0f} J")
    for each in tracker.history(worker, "gpu_power_W"):
        is_low_start = each.step == 0 and each.value < 600  # The first interval begins before the job's work does.
        if abs(each.value / 600 - 1) > 0.15 and not is_low_start:
            wrong.append(f"step {each.step} has {each.value:.0f} W for 600 W")
    for epoch in summary.epochs:
        counts["epochs with an energy" if epoch.gpu_energy_J else "epochs with only a range"] += 1
        if not epoch.gpu_energy_J and not epoch.min_energy_J <= true_J[epoch.epoch] <= epoch.max_energy_J:
            wrong.append(f"epoch {epoch.epoch} has a range that lacks its {true_J[epoch.epoch]:.0f} J")
    total_J, coverage = (tracker.job().data.metrics[f"job_gpu_energy_{name}"] for name in ("J", "coverage"))
    if abs(total_J / coverage / sum(true_J) - 1) > 0.02:
        wrong.append(f"the total is {total_J:.0f} J, covering {coverage:.1%}, for {sum(true_J):.0f} J")
    if not summary.complete or (worker.info.status, tracker.job().info.status) != ("FINISHED", "FINISHED"):
        wrong.append("the job did not end as finished")
    return {**counts, "epochs": len(true_J), "coverage": coverage, "unmeasured_s": round(summary.unmeasured_s)}, wrong
