"""The main job: YAML in, a browsable run out."""

import json
import os
import re

import numpy as np
import pytest

from tests.support.lab import ROOT, nvidia_uuid
from tests.support.programs import free_port
from tests.support.trackers import Tracker

PATIENT = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150, "ITWIN_PROFILE_START_TIMEOUT": 60}


@pytest.mark.parametrize(
    ("vendor", "tracker", "seconds", "error"),
    [("nvidia", "server", 30, 0.01), pytest.param("amd", "store", 3, 0.05, marks=pytest.mark.long)],
)
def test_two_ddp_ranks_log_their_own_gpus(lab, page, request, vendor, tracker, seconds, error):
    tracker = request.getfixturevalue(tracker)
    lab.gpus(2, vendor)
    lab.copy_program("trainer/bursty.py", "bursty.py")
    overrides = ["_target_=bursty.BurstyTrainer", "epochs=2", f"logger.experiment_name='{tracker.experiment or 'ddp'}'"]
    result = lab.torchrun(
        2, "-m", "itwin_profile", "train", ROOT / "configs/ddp.yaml", *overrides, SECONDS=seconds, **PATIENT
    ).finish()
    truths = sorted((json.loads(line)["true_J"] for line in re.findall(r"TOLD (\{.*?\})", result.stdout)), reverse=True)
    workers, job = tracker.workers(), tracker.job()
    assert [run.info.run_name for run in workers] == ["worker_0", "worker_1"]
    assert sorted((run.data.metrics["gpu_energy_J"] for run in workers), reverse=True) == pytest.approx(
        truths, rel=error
    )
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(sum(truths), rel=error)
    assert [run.data.tags["gpu_uuid"][-1] for run in workers] == ["0", "1"]
    assert [run.data.params["strategy"] for run in workers] == ["torch-ddp"] * 2
    assert workers[0].data.metrics["train_loss"] == workers[1].data.metrics["train_loss"]
    assert [each.step for each in tracker.history(workers[1], "epoch_gpu_energy_J")] == [0, 1]
    assert {run.info.status for run in tracker.runs()} == {"FINISHED"}
    assert not lab.processes()
    assert job.data.metrics["train_loss"] == workers[0].data.metrics["train_loss"]
    assert job.data.params["batch_size"] == workers[0].data.params["batch_size"]
    if tracker.uri.startswith("http"):
        page.goto(re.search(r"Charts: (\S+)", lab.cli("ui").stdout)[1])
        page.locator("path.js-line").nth(3).wait_for(state="attached")  # Each rank's power and utilisation


def test_the_mlflow_ui_shows_both_charts_and_the_report(lab, server, page):
    lab.gpus()
    lab.copy_program("trainer/bursty.py", "bursty.py")
    overrides = ["_target_=bursty.BurstyTrainer", "epochs=2", f"logger.experiment_name='{server.experiment}'"]
    said = lab.cli("train", ROOT / "configs/quickstart.yaml", *overrides, SECONDS=6, **PATIENT).stderr
    (worker,), job = server.workers(), server.job()
    assert worker.data.tags["gpu_uuid"] == nvidia_uuid(0)
    assert job.data.tags["mlflow.source.name"] == str(ROOT / "configs/quickstart.yaml")
    runs = f"{server.uri}/#/experiments/{job.info.experiment_id}/runs"
    page.goto(f"{runs}/{worker.info.run_id}/model-metrics")
    for key in ("gpu_power_W", "gpu_utilization_percent"):
        page.get_by_placeholder("Search metric charts").fill(f"^{key}")
        card = page.get_by_test_id("experiment-view-compare-runs-card").filter(has=page.get_by_title(key, exact=True))
        card.locator("path.js-line").first.wait_for(state="attached")
        assert card.locator("path.js-line").first.get_attribute("d").count("L") >= 2
    charts = f"Charts: {runs}/{worker.info.run_id}/model-metrics?workflowType=machine_learning\n"
    assert charts in said and charts in lab.cli("ui").stdout
    page.goto(f"{runs}/{job.info.run_id}")
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the GPU report").click()
    report = opened.value.frame_locator("iframe")
    report.locator(".js-plotly-plot path.js-line").first.wait_for(state="attached")
    assert report.locator("h1").inner_text().startswith("GPU ")


def test_quick_start_with_simulated_readings_says_so_everywhere(lab):
    lab.cli("init")
    assert (lab.folder / "quickstart.yaml").read_text() == (ROOT / "configs/quickstart.yaml").read_text()
    result = lab.cli("train", "quickstart.yaml", "epochs=8", "--backend", "simulated", **PATIENT)
    store = Tracker(re.search(r"itwin-profile ui --tracking-uri (\S+)", result.stderr)[1])
    (worker,) = store.workers()
    assert worker.data.metrics["validation_accuracy"] > 0.9
    assert 180 <= np.mean(store.values(worker, "gpu_power_W")) <= 420
    assert {run.data.tags["itwin_profile.simulated"] for run in store.runs()} == {"true"}
    assert all("SIMULATED" in output for output in (result.stderr, lab.cli("summary").stdout, lab.cli("list").stdout))
    summary = json.loads(lab.cli("summary", "--json").stdout)
    assert (summary["simulated"], summary["complete"], summary["samples"]) == (True, True, 8 * 1437)
    paths = [phase["path"] for phase in summary["phases"]]
    assert paths == [
        "epoch",
        "epoch/train",
        "epoch/train/data loading",
        "epoch/validation",
        "epoch/validation/data loading",
    ]


@pytest.mark.long
def test_several_loggers_each_get_losses_and_samples(lab, store):
    lab.gpus(watts=[200])
    result = lab.cli("train", ROOT / "configs/several-loggers.yaml", "epochs=2", "warmup_time=0", **PATIENT)
    assert all(f"{key}=" in result.stdout for key in ("train_loss", "gpu_power_W"))
    assert {"train_loss", "gpu_power_W"} <= set(store.workers()[0].data.metrics)
    boards = lab.folder / "mllogs/tensorboard"
    runs = sorted(str(path.parent.relative_to(boards)) for path in boards.rglob("events.*"))
    assert runs == [f"{lab.summary().job_id}/gpu-rank-0", "rank-0"]


def test_a_failure_marks_the_runs_and_resuming_ends_where_an_unbroken_run_does(lab, store):
    lab.gpus(watts=[200])
    told = lab.run_program("trainer/crashes_and_resumes.py", **PATIENT).told
    assert told == {"statuses": ["FAILED", "FAILED"], "same": True}
    (worker,), job = store.workers(), store.job()
    assert [each.step for each in store.history(worker, "train_loss")] == [0, 1, 1, 2]
    assert (job.info.status, len(lab.recording().calls)) == ("FINISHED", 2)
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(lab.summary().gpu_energy_J)
    assert sorted(os.listdir(lab.folder / "saved")) == ["best.pt", "last.pt"]


def test_a_dead_server_does_not_stall_the_trainer_and_sync_delivers_its_log(lab, store):
    dead = f"http://127.0.0.1:{free_port()}"
    config = ROOT / "configs/quickstart.yaml"
    result = lab.cli(
        "train", config, "epochs=2", 'measure_gpu_data="false"', "flush_timeout=1", MLFLOW_TRACKING_URI=dead
    )
    assert result.stderr.count("itwin-profile sync") == 1
    assert not lab.recording().calls
    lab.cli("sync", "--tracking-uri", store.uri)
    (worker,) = store.workers()
    assert (len(store.values(worker, "train_loss")), worker.data.params["batch_size"], worker.info.status) == (
        2,
        "32",
        "FINISHED",
    )


def test_doctor_tells_which_rank_reads_what_and_whether_the_tracker_answers(lab, server):
    lab.gpus(3)[0].faults = 2
    text = lab.cli("doctor", CUDA_VISIBLE_DEVICES="2,0").stdout
    assert f"local rank 0 reads GPU 2: Simulated NVIDIA H100 80GB HBM3 {nvidia_uuid(2)}" in text
    assert text.count("no energy counter: Not Supported") == 1
    assert "MLflow answers" in text
    assert (
        "does not answer" in lab.cli("doctor", "--tracking-uri", f"http://127.0.0.1:{free_port()}", exit_code=1).stdout
    )
