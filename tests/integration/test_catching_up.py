"""What a tracker lacks arrives later, what it has is not sent again, and odd trackers get the right runs."""

import json
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest

from itwin_profile.delivery.finalize import JobFinalizer
from itwin_profile.loggers.entries import Tags
from itwin_profile.loggers.mlflow.client import connect
from itwin_profile.loggers.mlflow.rest import RestClient
from itwin_profile.loggers.mlflow.sdk import SDKClient
from itwin_profile.loggers.mlflow.writer import RunWriter
from tests.support.recordings import backdate, write_call


def sync(folder, uri, experiment="experiment"):
    finalizer = JobFinalizer(folder, None, uri, print, experiment)
    finalizer.deliver_totals()
    finalizer.deliver_artifacts()
    return finalizer


def test_a_second_sync_sends_nothing(lab, server, proxy):
    write_call(lab.savedir / "job")
    sync(lab.savedir / "job", proxy.uri, server.experiment)
    proxy.requests.clear()
    sync(lab.savedir / "job", proxy.uri, server.experiment)
    paths = {path.partition("?")[0].rpartition("/")[2] for _, path, _ in proxy.requests}
    assert paths <= {"get", "get-by-name", "search", "get-history", "artifacts", "server-info"}


def test_points_that_a_backup_lacks_are_sent_again(lab, store):
    write_call(lab.savedir / "job", seconds=26)
    sync(lab.savedir / "job", store.uri)
    with closing(sqlite3.connect(lab.folder / "mlflow.db")) as database, database:
        database.execute("delete from metrics where step between 8 and 17 and key not like 'job_%'")
    assert sync(lab.savedir / "job", store.uri).exported_entries == 10
    assert [point.step for point in store.history(*store.workers(), "gpu_power_W")] == list(range(26))


def test_a_point_that_was_refused_once_arrives(lab, server, proxy):
    write_call(lab.savedir / "job")
    proxy.fault = lambda path, headers, body: "400" if b'"gpu_memory_used_MiB"' in body else None
    sync(lab.savedir / "job", proxy.uri, server.experiment)
    assert not server.history(*server.workers(), "gpu_memory_used_MiB")
    proxy.fault = None
    sync(lab.savedir / "job", proxy.uri, server.experiment)
    assert len(server.history(*server.workers(), "gpu_memory_used_MiB")) == 20


def test_a_copy_that_is_cut_off_names_the_whole_one_and_overwrites_nothing(lab, store):
    write_call(lab.folder / "moved/job", seconds=8, outcome=None, savedir=lab.savedir)
    backdate(lab.folder / "moved/job")
    write_call(lab.savedir / "job", savedir=lab.savedir)
    assert f"{lab.savedir}/job has more of it" in lab.cli("summary", "moved/job").stderr
    sync(lab.savedir / "job", store.uri)
    shutil.rmtree(lab.savedir)
    sync(lab.folder / "moved/job", store.uri)
    assert {run.info.status for run in store.runs()} == {"FINISHED"}
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(6000)


def test_a_tracker_that_ignores_filters_gets_no_write_to_anothers_run(lab, server, monkeypatch):
    theirs = server.client.create_run(server.client.create_experiment(server.experiment), run_name="theirs")
    search = RestClient.search_runs
    monkeypatch.setattr(RestClient, "search_runs", lambda client, experiments, query: search(client, experiments, ""))
    write_call(lab.savedir / "job")
    sync(lab.savedir / "job", server.uri, server.experiment)
    assert server.client.get_run(theirs.info.run_id).to_dictionary()["data"] == theirs.to_dictionary()["data"]
    assert sorted(run.info.run_name for run in server.runs()) == ["job", "theirs", "worker_0"]


def test_a_server_that_takes_only_presigned_uploads_gets_them_from_mlflows_client(server, tmp_path):
    client = connect(server.uri)
    run = client.create_run(client.create_experiment(server.experiment), "run", 0, {})
    info = SimpleNamespace(json=lambda: {"artifacts_presigned_only": True})
    with (
        mock.patch.object(client._session, "get", return_value=info),
        mock.patch.object(SDKClient, "upload_artifact") as upload,
    ):
        client.upload_artifact(run, tmp_path / "report.html", "")
    upload.assert_called_once_with(run, tmp_path / "report.html", "")


def test_azure_gets_tags_that_it_can_take():
    client = mock.Mock(tracking_uri="azureml://workspace")
    RunWriter(client, mock.MagicMock()).write([Tags({"k" * 200: "v" * 2000})])
    assert client.log_batch.call_args.args[3] == {"k" * 100: "v" * 1000}


def test_databricks_gets_an_experiment_in_the_users_folder(monkeypatch):
    monkeypatch.setenv("DATABRICKS_HOST", "http://127.0.0.1:9")
    monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
    answer = SimpleNamespace(json=lambda: json.loads('{"userName": "user@example.org"}'))
    with (
        mock.patch("mlflow.MlflowClient") as mlflow_client,
        mock.patch("mlflow.utils.databricks_utils.get_databricks_host_creds"),
        mock.patch("mlflow.utils.rest_utils.http_request_safe", return_value=answer),
    ):
        connect("databricks").create_experiment("digits")
    assert mlflow_client().create_experiment.call_args.args[0] == "/Users/user@example.org/digits"
