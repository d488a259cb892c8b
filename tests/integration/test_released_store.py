"""A store that release 44b32cd had half filled when its tracker went down. `store.json` holds its runs."""

import json
import shutil

from mlflow.entities import Metric, Param

from tests.support.lab import ROOT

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
