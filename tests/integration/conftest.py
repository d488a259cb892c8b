"""These tests measure real time, beside others that can take every core for a moment."""

from pathlib import Path

import pytest

# A figure outside its `approx` is measured once more, and the summary lists that as RERUN. No other failure is.
_MEASURE_AGAIN = pytest.mark.flaky(reruns=1, only_rerun=["±"])


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(_MEASURE_AGAIN)
