"""The console and CSV loggers, collections, and the arguments that loggers refuse."""

import pytest

from itwin_profile.errors import ConfigError
from itwin_profile.loggers import ConsoleLogger, LoggersCollection, PrometheusLogger
from itwin_profile.loggers.csv import CSVLogger
from itwin_profile.loggers.prometheus import _series
from itwin_profile.recording.metrics import Metric
from tests.support.readback import csv_column


def test_console_prints_metrics_and_saves_files(tmp_path, capsys):
    with ConsoleLogger(tmp_path, log_freq=2).start_logging() as logger:
        for batch_idx in range(3):
            logger.log(batch_idx, "loss", step=batch_idx, batch_idx=batch_idx)
        logger.log("hello", "note", kind="text")
        with pytest.raises(ConfigError, match="relative path"):
            logger.log("hello", "../outside", kind="text")
    assert capsys.readouterr().out.startswith("[rank 0, step 0] loss=0\n[rank 0, step 2] loss=2\n")
    assert [path.read_text() for path in tmp_path.rglob("note.txt")] == ["hello"]
    with pytest.raises(RuntimeError, match="not open"):
        logger.log(1, "loss")


@pytest.mark.parametrize(("chosen", "ranks"), [(0, [0]), ([1, 2], [1, 2]), (-1, [0, 1, 2])])
def test_log_on_workers(chosen, ranks):
    def logs_on(rank):
        with ConsoleLogger(log_on_workers=chosen).start_logging(rank) as logger:
            return logger.should_log()

    assert list(filter(logs_on, range(3))) == ranks


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConsoleLogger(log_freq=0),
        lambda: ConsoleLogger(log_on_workers="all"),
        lambda: LoggersCollection([ConsoleLogger(), ConsoleLogger()]),
        lambda: LoggersCollection(["mlflow"]),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(ValueError, match="log"):
        make()


def test_one_failing_logger_does_not_stop_a_collection(capsys):
    class Broken(ConsoleLogger):
        def log(self, *args, **kwargs):
            raise OSError("no space")

    with LoggersCollection([Broken(), ConsoleLogger()]).start_logging() as loggers:
        loggers.log(1, "loss")
        loggers.log(2, "loss")
    output = capsys.readouterr()
    assert (output.out.count("loss="), output.err.count("Broken failed")) == (2, 1)


def test_csv_logger_gains_columns_and_appends_to_an_earlier_file(tmp_path):
    for value, name in enumerate(["loss", "accuracy", "loss"]):
        with CSVLogger(tmp_path).start_logging(rank=3) as logger:
            logger.log(value, name, step=value)
            logger.log("dropped", "note", kind="text")
    table = tmp_path / "rank-3/metrics.csv"
    assert [csv_column(table, key) for key in ("step", "loss", "accuracy")] == [[0, 1, 2], [0, 2], [1]]


@pytest.mark.parametrize("arguments", [{"port": 0}, {"port": "9450"}, {"host": ""}])
def test_a_wrong_address_is_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        PrometheusLogger(**arguments)


@pytest.mark.parametrize(
    ("column", "key", "served"),
    [
        ("fan_speed_percent", "gpu_fan_speed_percent", ("gpu_fan_speed_ratio", 0.01)),
        ("fan_speed_rpm", "gpu_fan_speed_rpm", ("gpu_fan_speed_rpm", 1)),
        ("throttle", "gpu_throttled", ("gpu_throttled_ratio", 1)),
    ],
)
def test_a_prometheus_series_is_named_for_the_unit_that_it_holds(column, key, served):
    assert _series(Metric(column, key))[:2] == served
