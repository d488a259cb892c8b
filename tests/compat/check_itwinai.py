"""The drop-in, against the real itwinai 0.4.2. `make test-itwinai` runs this in an environment of its own."""

import json
import re

import pytest

from tests.support.lab import ROOT

PATIENT = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150, "ITWIN_PROFILE_WARMUP_TIME": 0}
ITWINAI_JOB = "trainer/itwinai_job.py"


def reported_watt_hours(lab, store, experiment):
    command = ["itwinai", "generate-scalability-report", "--tracking-uri", store.uri, "--experiment-name", experiment]
    text = lab.spawn(*command, COLUMNS=250).finish().stdout
    assert (lab.folder / "plots/gpu_energy_plot.png").exists()
    return float(re.search(r"total_energy_wh.*\n *\S+ +\d+ +([\d.]+)", text)[1])


def test_its_trainer_and_loggers_work_under_our_decorator_and_are_measured_once(lab, store):
    lab.gpus(watts=[450])
    told = lab.run_program(ITWINAI_JOB, CUDA_VISIBLE_DEVICES=0, **PATIENT).told
    (worker,) = store.workers()
    assert (told["children"], told["status"], told["switch"]) == (1, "RUNNING", True)
    assert "epoch_time_s" in worker.data.metrics
    assert len(store.values(worker, "gpu_power_W")) == round(told["true_s"])
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(told["true_J"], rel=0.02)
    assert reported_watt_hours(lab, store, "theirs") == pytest.approx(told["true_J"] / 3600, rel=0.07)


def test_its_scalability_report_reads_our_trainers_runs(lab, store):
    lab.gpus(2, watts=[400, 500])
    lab.torchrun(2, "-m", "itwin_profile", "train", ROOT / "configs/ddp.yaml", "warmup_time=0", **PATIENT).finish()
    summary = json.loads(lab.cli("summary", "--json").stdout)
    half_interval_J = 900 / 2
    assert reported_watt_hours(lab, store, "ddp") * 3600 == pytest.approx(
        summary["gpu_energy_J"], abs=half_interval_J + 36
    )
