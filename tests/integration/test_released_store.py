"""Stores that a release had half filled when its tracker went down. Each `store.json` holds the runs."""

import json
import shutil
from itertools import starmap

import pytest
from mlflow.entities import Metric, Param, RunTag

from tests.support.lab import ROOT
from tests.support.recordings import backdate

RELEASED = ROOT / "tests/data/released"


def test_sync_completes_it_with_no_duplicate(lab, store):
    stored, client = json.loads((RELEASED / "store.json").read_text()), store.client
    experiment, parent = client.create_experiment("released", (lab.folder / "artifacts").as_uri()), {}
    for run in stored["half_delivered"]:
        run_id = client.create_run(experiment, run["start_time"], {**run["tags"], **parent}, run["name"]).info.run_id
        metrics = [Metric(key, value, ms, step) for key, own in run["metrics"].items() for step, ms, value in own]
        client.log_batch(run_id, metrics, [Param(*each) for each in run["params"].items()])
        parent = parent or {"mlflow.parentRunId": run_id}
    job = shutil.copytree(RELEASED / "job", lab.savedir / "released")
    lab.cli("sync", job, "--tracking-uri", store.uri)
    assert "Delivered 0 new" in lab.cli("sync", job, "--tracking-uri", store.uri).stdout
    for run, whole in zip([store.job(), *store.workers()], stored["whole"], strict=True):
        assert {key: [[m.step, m.timestamp, m.value] for m in store.history(run, key)] for key in whole} == whole
        assert run.info.status == "FINISHED"


@pytest.mark.parametrize("name", ["sweep", "ranks", "killed"])
def test_sync_completes_a_store_of_b8645e7_as_that_release_did(lab, server, name):
    folder, client = ROOT / "tests/data/b8645e7" / name, server.client
    stored = json.loads((folder / "store.json").read_text())
    experiment = client.create_experiment(server.experiment)
    runs = [client.create_run(experiment, run["start_time"], run_name=run["name"]) for run in stored["half_delivered"]]
    # A server chooses its own ids.
    new_names = {old["run_id"]: new.info.run_id for old, new in zip(stored["half_delivered"], runs, strict=True)}
    new_names[stored["tracking_uri"]] = server.uri
    new_names[f'"experiment_name":"{name}"'] = f'"experiment_name":"{server.experiment}"'
    new_names['"experiment_id":"1"'] = f'"experiment_id":"{experiment}"'

    def renamed(text):
        for old, new in new_names.items():
            text = text.replace(old, new)
        return text

    for run in json.loads(renamed(json.dumps(stored["half_delivered"]))):
        metrics = [Metric(key, value, ms, step) for key, own in run["metrics"].items() for step, ms, value in own]
        params, tags = starmap(Param, run["params"].items()), starmap(RunTag, run["tags"].items())
        client.log_batch(run["run_id"], metrics, list(params), list(tags))
        if run["status"] != "RUNNING":
            client.set_terminated(run["run_id"], run["status"], run["end_time"])
    job = shutil.copytree(folder / "job", lab.savedir / stored["job_id"])
    for path in [*job.glob("rank-*/*.events.jsonl"), *job.glob("*.json")]:
        path.write_text(renamed(path.read_text()))
    backdate(job)

    lab.cli("sync", job)
    assert "Delivered 0 new" in lab.cli("sync", job).stdout
    now = {run.info.run_name: run for run in server.runs()}
    assert sorted(run.info.run_name for run in server.runs()) == sorted(run["name"] for run in stored["whole"])
    for whole in stored["whole"]:
        run = now[whole["name"]]
        assert run.info.status == whole["status"]
        for key, points in whole["metrics"].items():
            found = [(point.step, point.value) for point in server.history(run, key)]
            if whole["name"].startswith("trial") and key.startswith("epoch_"):
                # Each trial has three epochs. That release lost the last if it ended in its run's last millisecond.
                assert len(found) <= 3
                found = found[: len(points)]
            if key == "job_mean_gpu_utilization_percent" and not whole["name"].startswith("trial"):
                # That release left the warm-up out, as the changelog says.
                points = [(step, None, lab.summary().gpu_utilization_percent) for step, _, _ in points]
            assert found == [(step, pytest.approx(value, rel=1e-5)) for step, _, value in points], (whole["name"], key)
