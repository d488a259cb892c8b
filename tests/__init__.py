import pytest

pytest.register_assert_rewrite("tests.support.jobs", "tests.support.rules")
