"""Decisions that several parts of the product rely on, and must agree on."""

import asyncio
import logging
import threading
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from itwin_profile import phase
from itwin_profile.backends import Device
from itwin_profile.backends.selection import TorchDevice, select_devices
from itwin_profile.cli import app
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import Rank
from itwin_profile.common.redaction import redact, redact_params
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.series import SeriesOffset, series_length
from itwin_profile.loggers import MLFlowLogger
from itwin_profile.loggers.mlflow.target import other_loggers, resolve_target
from itwin_profile.monitor import phases
from itwin_profile.settings import Settings
from itwin_profile.timeline.calls import load_calls
from itwin_profile.timeline.curves import job_curves
from itwin_profile.trainer.config import TrainingConfig
from itwin_profile.views.tables import totals
from tests.support.fake_clock import Job, Run
from tests.support.recordings import write_call

GPUS = [Device(f"GPU-{index}", "GPU", index) for index in range(4)]


def points(stream):
    entries = [entry for batch, _ in RecordingCursor.of_stream(stream).batches(has_ended=True) for entry in batch]
    return [entry for entry in entries if getattr(entry, "axis", "") == "time"]


@pytest.fixture
def tracker():
    (tracker := phases.PhaseTracker()).open()
    yield tracker
    tracker.close()


@pytest.mark.parametrize(("busy_s", "idle_s"), [(4.6, 0.6), (4.6, 1.6), (2, 1), (5, 0.001), (9, 3)])
def test_the_warm_up_delays_the_curves_and_the_mean_covers_the_whole_call(tmp_path, busy_s, idle_s):
    run = Run(tmp_path, Job("ideal").add(busy_s, 1.0).add(idle_s), warmup_time=5)
    percents = [
        each.values["gpu_utilization_percent"]
        for each in points(run.recording.calls[0])
        if "gpu_power_W" in each.values
    ]
    mean = run.summary.gpu_utilization_percent
    skipped_s = run.summary.warmup_s
    assert mean == pytest.approx(100 * busy_s / (busy_s + idle_s), abs=3)
    assert sum(percents) / len(percents) == pytest.approx(
        100 * max(busy_s - skipped_s, 0) / (busy_s + idle_s - skipped_s), abs=8
    )
    assert f"{mean:.0f}% utilisation" in run.closing_line
    assert len(job_curves(load_calls(run.recording), 1.0, 5.0).power_W) == len(percents)
    assert (skipped_s == 5) == (busy_s + idle_s >= 6)


def test_the_verdict_and_the_utilisation_agree(tmp_path):
    summary = Run(tmp_path, Job("ideal").add(4.7).add(4.3, 1.0), warmup_time=5).summary
    assert "GPU idle 52% of the run" in summary.verdict or "GPU idle 53% of the run" in summary.verdict
    assert dict(totals(summary))["GPU utilisation"] in ("47%", "48%")


@pytest.mark.parametrize("settings", [{"warmup_time": 5}, {"warmup_time": 2.5, "log_interval": 3}, {"warmup_time": 30}])
def test_the_end_of_a_stream_tells_as_much_as_reading_all_of_it(tmp_path, settings):
    (stream,) = Run(tmp_path, Job("ideal").bursts(12), **settings).recording.calls
    assert series_length(stream) == SeriesOffset().after(points(stream))


@pytest.mark.parametrize(
    ("rank", "torch_MiB", "contexts_MiB", "expected"),
    [
        (Rank(1, 1, 2), {}, {}, [1]),
        (Rank(1, 1, 2), {0: 2, 1: 9000}, {}, [1]),
        (Rank(1, 1, 2), {0: 2}, {}, [1]),
        (Rank(1, 1, 2), {0: 2, 1: 2}, {}, [1]),
        (Rank(1, 1, 2), {}, {0: 500, 1: 9000}, [1]),
        (Rank(1, 1, 2), {}, {0: None, 1: None}, [1]),
        (Rank(1, 1, 2), {0: 9000}, {}, [0]),
        (Rank(1, 1, 2), {0: 2, 2: 9000, 3: 9000}, {}, [2, 3]),
        (Rank(), {0: 2, 3: 9000}, {}, [3]),
        (Rank(), {0: 2, 1: 2}, {}, [0, 1]),
        (Rank(), {}, {0: 500, 2: 9000, 3: 8000}, [2, 3]),
    ],
)
def test_a_stray_context_does_not_make_a_gpu_the_ranks(rank, torch_MiB, contexts_MiB, expected):
    held = [TorchDevice(index, f"GPU-{index}", None, MiB) for index, MiB in torch_MiB.items()]
    contexts = {GPUS[index]: MiB for index, MiB in contexts_MiB.items()}
    assert [each.index for each in select_devices(rank, GPUS, [], held, contexts).devices] == expected


def test_a_text_logger_is_no_logger(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    for logger in (logging.getLogger("train"), logging.LoggerAdapter(logging.getLogger("train"))):
        assert resolve_target(logger, Rank(), "run") == resolve_target(None, Rank(), "run") is not None
        assert other_loggers(logger, Rank()) == []


def test_mlflows_variables_choose_the_experiment_and_the_run(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the environment")
    assert MLFlowLogger().target.experiment_name == "from the environment"
    assert MLFlowLogger(experiment_name="mine").target.experiment_name == "mine"
    monkeypatch.setenv("MLFLOW_RUN_ID", "given")
    assert resolve_target(MLFlowLogger(), Rank()).run_id == "given"
    assert resolve_target(MLFlowLogger(), Rank(1, 1, 2)).job_run_id(Rank(1, 1, 2)) == "given"


@pytest.mark.parametrize("command", [["summary"], ["list"], ["report", "-o", "a.html"], ["export", "-o", "a.csv"]])
def test_commands_follow_the_savedir_variable(tmp_path, monkeypatch, command):
    write_call(tmp_path / "elsewhere/job")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, command, env={"ITWIN_PROFILE_SAVEDIR": "elsewhere"}, catch_exceptions=False)
    assert result.exit_code == 0


def test_choices_are_not_case_sensitive():
    assert Settings.resolve({"backend": "AUTO"}).backend == "auto"
    assert TrainingConfig({"loss": "MSE", "optimizer": "AdamW"}).optimizer == "adamw"
    assert MLFlowLogger(log_freq="Batch").log_freq == "batch"


def test_threads_in_one_phase_count_its_time_once(tracker, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(phases, "monotonic", lambda: now[0])
    all_inside = threading.Barrier(50, action=lambda: now.__setitem__(0, 3.0))
    threads = [threading.Thread(target=phase("load")(all_inside.wait)) for _ in range(50)]
    [each.start() for each in threads], [each.join() for each in threads]
    progress = tracker.collect(3.0)
    assert progress.tallies == {("load",): (50, 3.0)}
    assert [(span.start, span.end) for span in progress.ended] == [(0, 3)]


def test_coroutines_do_not_nest_in_each_other(tracker):
    async def request(number):
        with phase("even" if number % 2 else "odd"):
            await asyncio.sleep(0)
            with phase("inner"):
                await asyncio.sleep(0)

    async def serve():
        await asyncio.gather(*map(request, range(20)))

    asyncio.run(serve())
    counts = {path: count for path, (count, _) in tracker.collect(time.monotonic()).tallies.items()}
    assert counts == {("odd",): 10, ("even",): 10, ("odd", "inner"): 10, ("even", "inner"): 10}


@pytest.mark.parametrize(("name", "depth"), [("same", 1), ("{parity}", 2), ("{level}", phases.MAX_DEPTH + 1)])
def test_recursion_makes_few_phases(tracker, name, depth):
    entered = [phase(name.format(level=level, parity=level % 2)) for level in range(5000)]
    [each.__enter__() for each in entered], [each.__exit__() for each in reversed(entered)]
    progress = tracker.collect(time.monotonic())
    assert (len(progress.tallies), max(map(len, progress.tallies)), progress.running) == (depth, depth, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://bob:S3cr3t/Pw@host/db", "postgresql://bob:***@host/db"),
        ("mysql://bob:12/3#4@host:3306/db failed", "mysql://bob:***@host:3306/db failed"),
        ("http://ann:p@ss@mlflow:5000/a@b", "http://ann:***@mlflow:5000/a@b"),
        ("https://t0ken@host/?sig=abc&x=1", "https://***@host/?sig=***&x=1"),
        ("http://mlflow:5000/users/a@b.org", "http://mlflow:5000/users/a@b.org"),
        ("mlflow ui --backend-store-uri sqlite:///mllogs/mlflow/mlflow.db", None),
        ("postgresql://u:p@ss/word@h/db", "postgresql://u:***@h/db"),
        ("postgresql://h:5432/db?user=a@b", None),
        ("url: /x?X-Amz-Signature=1&X-Amz-Security-Token=2", "url: /x?X-Amz-Signature=***&X-Amz-Security-Token=***"),
        ("bad password: mlflow", "bad password: ***"),
        ("sent abc123def to http://host", "sent *** to http://host"),
    ],
)
def test_only_the_secret_is_hidden(monkeypatch, text, expected):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "abc123def")
    assert redact(text) == (expected or text)


def test_parameters_of_any_shape_lose_only_their_secrets():
    given = {"weights": np.ones(2), "api-key": "a", "accessToken": "b", "users": [{"password": "c"}], "token": None}
    assert list(redact_params(given).values()) == ["[1. 1.]", "***", "***", "[{'password': '***'}]", "None"]


def test_a_phase_that_ends_on_another_thread_is_closed(tracker):
    marked = phase("moved")
    (thread := threading.Thread(target=marked.__enter__)).start()
    thread.join()
    marked.__exit__()
    assert tracker.collect(time.monotonic()).running == []


def test_a_survived_error_is_logged_with_its_traceback_and_without_secrets(caplog, capsys):
    with caplog.at_level(logging.DEBUG, "itwin_profile"), suppress_and_log("cannot connect"):
        raise OSError("http://ann:" + "hunter2@host")
    assert all(part in caplog.text for part in ("cannot connect", "Traceback", "http://ann:***@host"))
    assert capsys.readouterr().err == ""
