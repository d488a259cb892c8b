"""The failure policy, on a logger that fails in each way."""

import pytest

from itwin_profile.common.retry import FailurePolicy, NotYetError
from itwin_profile.delivery.exporters import LoggerExporter
from itwin_profile.delivery.worker import ExportWorker, flush
from itwin_profile.loggers import Logger
from itwin_profile.loggers.entries import Metrics, Params
from itwin_profile.monitor.local_loggers import RelayQueue

EVERYTHING = [(key, step) for step in range(3) for key in "abc"]


class Picky(Logger):
    """Takes only numbers, and raises the next of `errors` for the key b."""

    def __init__(self, errors):
        super().__init__()
        self.errors, self.got = list(errors), []

    def log(self, item, identifier, kind="metric", step=None, **kwargs):
        float(item)
        if identifier == "b" and self.errors:
            raise self.errors.pop(0)
        self.got.append((identifier, step))


def deliver(logger, first=(), prefix=None):
    """Returns the warnings, and how often the exporter had to be asked again."""
    queue, warnings = RelayQueue(), []
    for entry in (*first, *(Metrics(dict.fromkeys("abc", 1.0), step, 0, "time") for step in range(3))):
        queue.put(entry)
    exporter = LoggerExporter(queue.entries, lambda: logger, 0, str, FailurePolicy("Picky", warnings.append), prefix)
    for retries in range(100):
        try:
            exporter.export(has_ended=True)
        except (ConnectionError, NotYetError):
            continue
        return warnings, retries
    pytest.fail("stuck")


def test_a_logger_that_takes_only_numbers_gets_all_of_those():
    warnings, retries = deliver(logger := Picky([]), [Params({"strategy": "ddp", "host": "node"})])
    assert (logger.got, len(warnings), retries) == (EVERYTHING, 1, 0)
    assert "cannot deliver strategy to Picky (ValueError" in warnings[0]


@pytest.mark.parametrize("error", [KeyError("b"), RuntimeError("no")])
def test_a_refused_key_costs_no_other(error):
    warnings, retries = deliver(logger := Picky([error] * 50))
    assert (logger.got, len(warnings)) == ([each for each in EVERYTHING if each[0] != "b"], 1)
    assert retries <= 2


@pytest.mark.parametrize("errors", [[ConnectionError()] * 20, [RuntimeError()] * 2])
def test_a_passing_failure_loses_and_doubles_nothing(errors):
    assert deliver(logger := Picky(errors)) == ([], len(errors))
    assert logger.got == EVERYTHING


def test_a_logger_that_fails_on_several_keys_is_not_given_up_on():
    class Worse(Picky):
        def log(self, item, identifier, **kwargs):
            super().log(item, "b" if identifier == "a" else identifier, **kwargs)

    queue, warnings, logger = RelayQueue(), [], Worse([RuntimeError("no")] * 99)
    for step in range(3):
        queue.put(Metrics(dict.fromkeys("abc", 1.0), step, 0, "time"))
    policy = FailurePolicy("Worse", warnings.append)
    assert (
        flush([ExportWorker(LoggerExporter(queue.entries, lambda: logger, 0, str, policy), 1, policy)], "returned", 60)
        == []
    )
    assert (logger.got, len(warnings), logger.is_initialized) == ([("c", step) for step in range(3)], 1, False)


def test_a_prefix_is_for_our_keys_alone():
    deliver(logger := Picky([]), [Metrics({"loss": 1.0}, 9, 0)], "system/")
    assert logger.got[:2] == [("loss", 9), ("system/a", 0)]
