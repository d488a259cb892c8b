"""What a step's autograd graph tells of how it computes."""

import pytest
import torch
from torch.nn import functional

from itwin_profile.monitor.autograd_graph import add_graph
from itwin_profile.recording.computation import Computation


@pytest.mark.parametrize(
    ("loss_of", "fp32_only"),
    [
        (lambda x: functional.binary_cross_entropy(x.sigmoid(), torch.ones(4, 4)), ["the binary cross entropy"]),
        (lambda x: functional.binary_cross_entropy_with_logits(x, torch.ones(4, 4)), []),
        (lambda x: torch.fft.irfft2(torch.fft.rfft2(x)).sum(), ["torch.fft"]),
        (lambda x: torch.linalg.svdvals(x).sum(), ["torch.linalg"]),
        (lambda x: torch.linalg.inv(x).sum(), ["torch.linalg"]),
        (lambda x: torch.linalg.vector_norm(x), []),
    ],
)
def test_operations_that_autocast_would_break_are_found(loss_of, fp32_only):
    computation = Computation()
    add_graph(computation, [loss_of(torch.eye(4, requires_grad=True)).grad_fn], ())
    assert computation.fp32_only == fp32_only
