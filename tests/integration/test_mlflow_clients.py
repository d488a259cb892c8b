"""One contract for both clients, against a real `mlflow server`. `make test-oldest` runs it on the oldest."""

import base64
import math
import os
import ssl
import subprocess
import uuid

import pytest

from itwin_profile.common.retry import OutageError, RefusedError
from itwin_profile.loggers.mlflow.client import MissingError, Point, configure_own_process, needs_sdk
from itwin_profile.loggers.mlflow.rest import RestClient
from itwin_profile.loggers.mlflow.sdk import SDKClient
from tests.support.programs import free_port, require_program
from tests.support.trackers import FaultyProxy


@pytest.fixture(params=[RestClient, SDKClient])
def connect(request, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {**os.environ, "HOME": str(tmp_path)})

    def connect(uri):
        configure_own_process(uri)
        return request.param(uri)

    return connect


@pytest.fixture
def client(connect, proxy):
    return connect(proxy.uri)


@pytest.fixture
def run(client):
    return client.create_run(client.create_experiment(uuid.uuid4().hex), "näme", 1000, {"a": "1", "empty": ""})


def basic(credentials):
    return "Basic " + base64.b64encode(credentials.encode()).decode()


def test_experiments(client, server):
    name = f"{uuid.uuid4().hex} /&ü"
    assert client.find_experiment(name) is None
    number = client.create_experiment(name)
    assert (client.find_experiment(name), number in client.experiment_names()) == ((number, False), True)
    with pytest.raises(RefusedError):
        client.create_experiment(name)
    server.client.delete_experiment(number)
    assert (client.find_experiment(name).is_deleted, number in client.experiment_names()) == (True, False)


def test_a_run_keeps_what_is_logged(client, run, server):
    points = [Point("x", 1.5, 2000, 0), Point("x", 0.0, 1_800_000_000_000, 2**40), Point("nan", math.nan, 1, 1)]
    client.log_batch(run.run_id, [*points, Point("inf", -math.inf, 1, 1)], {"p": "ü"}, {"a": "2"})
    client.set_status(run.run_id, "KILLED", 3000)
    now = client.get_run(run.run_id)
    assert (now.status, now.start_ms, now.end_ms, now.params) == ("KILLED", 1000, 3000, {"p": "ü"})
    assert (now.tags["a"], now.tags["empty"], now.tags["mlflow.runName"], run.end_ms) == ("2", "", "näme", None)
    assert (now.latest["x"], math.isnan(now.latest["nan"].value), now.latest["inf"].value < -1e308) == (points[1], 1, 1)
    assert [each.value for each in server.client.get_metric_history(run.run_id, "x")] == [1.5, 0]


def test_searches(client, run):
    other = client.create_run(run.experiment_id, None, 2000, {"a": "2"})
    assert [each.run_id for each in client.search_runs([run.experiment_id], "tags.`a` = '2'")] == [other.run_id]
    client.delete_run(other.run_id)
    assert not list(client.search_runs([run.experiment_id], "tags.`a` = '2'"))
    assert client.get_run(other.run_id).is_deleted


def test_artifacts(client, run, tmp_path):
    (file := tmp_path / "a b+ü.bin").write_bytes(bytes(range(256)))
    assert client.list_artifacts(run, "top") == {}
    client.upload_artifact(run, file, "top/inner")
    client.upload_artifact(run, file, "")
    assert client.list_artifacts(run, "top/inner") == {file.name: 256}
    assert client.list_artifacts(run, "") == {"top": 0, file.name: 256}
    client.download_artifact(run, f"top/inner/{file.name}", tmp_path / "down")
    assert (tmp_path / "down/top/inner" / file.name).read_bytes() == file.read_bytes()


def test_lasting_failures(client, run, proxy):
    with pytest.raises(MissingError):
        client.get_run("0" * 32)
    with pytest.raises(RefusedError):
        client.log_batch(run.run_id, [Point("a//%", 1, 1, 1)], {}, {})
    client.delete_run(run.run_id)
    with pytest.raises(RefusedError):
        client.log_batch(run.run_id, [Point("x", 1, 1, 1)], {}, {})
    proxy.fault = "400"
    with pytest.raises(RefusedError):
        client.get_run(run.run_id)


@pytest.mark.parametrize("fault", ["401", "429", "500", "503", "reset"])
def test_passing_failures(client, proxy, fault):
    proxy.fault = fault
    with pytest.raises(OutageError):
        client.experiment_names()


def test_a_server_that_is_not_there(connect):
    with pytest.raises(OutageError):
        connect(f"http://127.0.0.1:{free_port()}").experiment_names()


@pytest.mark.parametrize(
    ("variables", "file", "user", "expected"),
    [
        ({}, "", "", None),
        ({"TOKEN": "t"}, "", "", "Bearer t"),
        ({"TOKEN": "t", "USERNAME": "ann"}, "", "", "Bearer t"),
        ({"TOKEN": "t", "USERNAME": "ann", "PASSWORD": "pä:ss"}, "", "", basic("ann:pä:ss")),
        ({"TOKEN": "t"}, "mlflow_tracking_username = bob\nmlflow_tracking_password = f", "", basic("bob:f")),
        ({"PASSWORD": "e"}, "mlflow_tracking_username = bob\nmlflow_tracking_password = f", "", basic("bob:e")),
        ({"TOKEN": "t"}, "", "eve:u@", basic("eve:u")),
    ],
)
def test_credentials_mean_the_same_whenever_they_are_set(connect, proxy, tmp_path, variables, file, user, expected):
    client = connect(proxy.uri.replace("//", f"//{user}"))
    os.environ.update({f"MLFLOW_TRACKING_{name}": value for name, value in variables.items()})
    (tmp_path / ".mlflow").mkdir()
    (tmp_path / ".mlflow/credentials").write_text(f"[mlflow]\n{file}")
    client.experiment_names()
    assert proxy.requests[-1][2].get("Authorization") == expected


def test_tls(connect, shared_server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(make, check=True, capture_output=True)
    (both := tmp_path / "both.pem").write_text(key.read_text() + certificate.read_text())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(both)
    context.verify_mode = ssl.CERT_REQUIRED
    proxy = FaultyProxy(shared_server.port, context)
    client, before = connect(proxy.uri), dict(os.environ)

    def answers(**variables):
        os.environ.clear()
        os.environ.update(before, **{f"MLFLOW_TRACKING_{name}": str(value) for name, value in variables.items()})
        try:
            return bool(client.experiment_names())
        except OutageError:
            return False

    try:
        assert not answers(CLIENT_CERT_PATH=both)
        assert not answers(SERVER_CERT_PATH=certificate)
        assert answers(CLIENT_CERT_PATH=both, SERVER_CERT_PATH=certificate)
        with pytest.warns(match="Unverified HTTPS"):
            assert answers(CLIENT_CERT_PATH=both, INSECURE_TLS="True")
    finally:
        proxy.close()


@pytest.mark.parametrize(
    ("uri", "variable", "expected"),
    [
        ("https://host", "MLFLOW_TRACKING_TOKEN", False),
        ("https://host", "MLFLOW_TRACKING_AWS_SIGV4", True),
        ("https://host", "MLFLOW_TRACKING_AUTH", True),
        ("databricks", "HOME", True),
        ("sqlite:///a.db", "HOME", True),
    ],
)
def test_what_only_the_package_can_serve(monkeypatch, uri, variable, expected):
    monkeypatch.setenv(variable, "true")
    assert needs_sdk(uri) == expected
