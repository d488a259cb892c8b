"""Each kind of opportunity on simulated CUDA: a wasteful job, and the same job mended."""

import pytest

from tests.support.cuda import CudaLab
from tests.support.lab import line_of

MARKERS = {
    "padding": "loads",
    "small_batch": None,
    "frequent_evaluation": "evaluates",
    "slow_attention": "scores",
    "data_parallel": "replicates",
    "debug_mode": "debugs",
    "oversubscribed_cpu": "threads",
}


def kinds(job):
    return [each.kind for each in job.summary.opportunities]


def test_a_busy_job_in_fp32_is_told_so_and_can_ignore_it(lab):
    job = CudaLab(lab).run("wasteful.py", "full_precision")
    (found,) = job.summary.opportunities
    assert (found.kind, found.location) == ("full_precision", line_of("cuda/wasteful.py", "# forward"))
    assert "It could run" in job.summary.verdict
    assert found.message in job.process.stderr
    assert "is healthy" not in lab.cli("summary").stdout
    assert "full_precision" not in lab.cli("summary", "--ignore", "full_precision").stdout


@pytest.mark.long
def test_a_loss_that_autocast_refuses_is_kept_out_of_it(lab):
    (found,) = CudaLab(lab).run("wasteful.py", "full_precision", BCE=1).summary.opportunities
    assert "Keep the binary cross entropy out of autocast" in found.advice


@pytest.mark.long
@pytest.mark.parametrize("kind", ["full_precision", *MARKERS])
def test_the_gain_lies_in_the_range(lab, kind):
    cuda, gpus = CudaLab(lab), 2 if kind == "data_parallel" else 1
    wasteful = cuda.run("wasteful.py", kind, gpus=gpus)
    assert kinds(wasteful) == [kind]
    (found,) = wasteful.summary.opportunities
    if marker := MARKERS.get(kind):
        assert found.location == line_of("cuda/wasteful.py", f"# {marker}")
    mended = cuda.run("wasteful.py", kind, "mended", gpus=gpus, ranks=gpus)
    gain = mended.process.told["samples_per_s"] / wasteful.process.told["samples_per_s"]
    print(f"RANGE {kind}: {found.min_speedup:.2f} to {found.max_speedup:.2f}, and {gain:.2f} came")
    assert found.min_speedup <= gain
    # Four times the batch can reach its bound exactly, and the script's own timing is good to 2%.
    allowance = 1.02 if kind == "small_batch" else 1
    assert gain <= allowance * found.max_speedup or " to over 20 times" in found.message
    if kind == "small_batch":  # The advice holds until the batch is large enough.
        mended = cuda.run("wasteful.py", kind, "tuned")
    assert kinds(mended) == []


@pytest.mark.long
def test_tensor_activity_estimates_the_mfu(lab):
    job = CudaLab(lab).run("wasteful.py", "full_precision", "mended", ITWIN_PROFILE_EXTRA_METRICS=1)
    flops_per_sample = 2 * 4096**2 * (3 * 4 - 1)  # The first layer's input needs no gradient.
    true_percent = 100 * flops_per_sample * job.process.told["samples_per_s"] / 989e12
    assert job.summary.steady.estimated_mfu_percent == pytest.approx(true_percent, rel=0.1)
