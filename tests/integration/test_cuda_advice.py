"""Jobs that copy, wait or infer, on the CUDA build of torch. `benchmarks/scorecard` has public ones."""

import pytest

from tests.support.cuda import CudaLab
from tests.support.lab import line_of

pytestmark = pytest.mark.long


@pytest.fixture
def cuda(lab):
    return CudaLab(lab)


def top(job):
    return next(found for found in job.summary.findings if found.kind != "slow_startup")


def line(marker):
    return line_of("cuda/shapes.py", f"# {marker}")


def test_pinning_gains_what_was_forecast(cuda):
    slow = cuda.run("shapes.py", "copies", speed=0.04)
    found, rate = top(slow), slow.summary.steady.steps_per_s
    assert (found.kind, found.location, found.edit_location) == (
        "copy_bound",
        line("copies"),
        line("builds the loader"),
    )
    gain = cuda.run("shapes.py", "pinned_copies", speed=0.04).summary.steady.steps_per_s / rate
    assert found.expected_speedup == pytest.approx(gain, rel=0.25)


@pytest.mark.parametrize(("name", "marker"), [("on_a_thread", "on the thread"), ("numpy_list", "lists")])
def test_the_line_that_works_is_named(cuda, name, marker):
    found = top(cuda.run("shapes.py", name))
    assert (found.kind, found.location) == ("host_bound", line(marker))


def test_the_gpus_of_a_split_model_take_turns(cuda):
    assert top(cuda.run("shapes.py", "split_model", gpus=2)).kind == "taking_turns"


@pytest.mark.parametrize("card", ["h100", "geforce"])
@pytest.mark.parametrize(("name", "rank"), [("slow_rank", 1), ("uneven_lengths", None)])
def test_short_waits_are_found(cuda, name, rank, card):
    job = cuda.run("shapes.py", name, gpus=2, ranks=2, card=card)
    assert (top(job).kind, top(job).rank) == ("straggler", rank)
    if job.truth:
        assert job.summary.waiting_s == pytest.approx(job.truth.spinning_s, rel=0.3)


def test_generated_tokens_count(cuda):
    job = cuda.run("shapes.py", "generates")
    assert (job.summary.steps, job.summary.samples, job.summary.tokens) == (6, 12, job.process.told["tokens"])
