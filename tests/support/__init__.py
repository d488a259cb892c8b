"""Real parts for the tests to use: processes, trackers, a browser. Only the GPU is simulated."""

import pytest

# So that a failure there shows its values, and a missed `approx` is measured again like any other.
pytest.register_assert_rewrite("tests.support.jobs")
