import os
import shutil
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.lab import Lab
from tests.support.programs import require_program
from tests.support.signals import give_children_default_signals
from tests.support.trackers import FaultyProxy, MLflowServer, Tracker

for name in [
    name for name in os.environ if name.startswith(("ITWIN_PROFILE_", "MLFLOW_", "SLURM_", "WANDB_", "COLUMNS"))
]:
    del os.environ[name]
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    PYTHONPATH=str(Path(__file__).parent / "support/site"),
)
give_children_default_signals()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path, tmp_path_factory):
    lab = Lab(tmp_path, tmp_path_factory.getbasetemp())
    yield lab
    lab.close()
    lab.check_jobs()


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A SQLite store to copy, since making one takes seconds."""
    from itwin_profile.loggers.mlflow.client import connect

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    connect(f"sqlite:///{path}")
    with closing(sqlite3.connect(path)) as database, database:  # MLflow would put them in the working directory.
        database.execute("update experiments set artifact_location = ?", [str(path.parent / "artifacts")])
    return path


@pytest.fixture
def store(lab, empty_store):
    """An empty SQLite tracker, which is the lab's MLFLOW_TRACKING_URI."""
    uri = lab.env["MLFLOW_TRACKING_URI"] = f"sqlite:///{shutil.copy(empty_store, lab.folder / 'mlflow.db')}"
    return Tracker(uri)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, empty_store):
    server = MLflowServer(Path(shutil.copy(empty_store, tmp_path_factory.mktemp("server"))))
    yield server.start()
    server.stop()


@pytest.fixture
def server(lab, shared_server):
    """A real server as the lab's MLFLOW_TRACKING_URI. Log to the experiment that EXPERIMENT names."""
    lab.env.update(MLFLOW_TRACKING_URI=shared_server.uri, EXPERIMENT=uuid.uuid4().hex[:8])
    return Tracker(shared_server.uri, lab.env["EXPERIMENT"])


@pytest.fixture
def proxy(lab, server, shared_server):
    """Stands between the lab and `server`."""
    proxy = FaultyProxy(shared_server.port)
    lab.env["MLFLOW_TRACKING_URI"] = proxy.uri
    yield proxy
    proxy.close()


@pytest.fixture
def page():
    """A page in headless Chromium that can reach nothing but loopback."""
    executable = require_program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    arguments = [
        "--disable-background-networking",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=arguments)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.context.set_default_timeout(180_000)  # also for the pages that it opens
        yield page
        browser.close()
