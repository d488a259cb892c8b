"""The one table of findings, and that of opportunities.

To add a finding, give it a row here, and yield it from a module that `analysis/findings.py` asks.
"""

from typing import NamedTuple

MIN_FINDING_SHARE = 0.1  # of the span that is judged
MIN_FINDING_S = 1.5


class Kind(NamedTuple):
    """What every view calls a finding, and the share of the judged span that it must cost."""

    title: str
    min_share: float = MIN_FINDING_SHARE
    names_cause: bool = True  # whether it says why a GPU was idle


KINDS = {
    "input_bound": Kind("The GPU waits for data"),
    "copy_bound": Kind("The GPU waits for copies"),
    "checkpoint_bound": Kind("The GPU waits for checkpoints"),
    # Any job does some work on the host and leaves some gaps between kernels, so these need more.
    "host_bound": Kind("The GPU waits for your Python code", 0.15),
    "sync_bound": Kind("The host and the GPU take turns", 0.15),
    "launch_bound": Kind("The kernels are too small to keep the GPU busy", 0.25),
    "unexplained_idle": Kind("The GPU is idle, and the cause is not proved", 0.25, names_cause=False),
    "gc_pauses": Kind("The GPU waits for garbage collection"),
    "recompiling": Kind("The model is compiled again and again"),
    "slow_startup": Kind("The job is slow to start"),
    "waiting": Kind("The GPU reads as busy, but does little work", names_cause=False),
    "straggler": Kind("One rank holds up the others"),
    "taking_turns": Kind("The GPUs of one model take turns", 0.25),
    "slowing_down": Kind("The steps get slower", names_cause=False),
    "throttled": Kind("The GPU is throttled", names_cause=False),
    "memory_growth": Kind("Memory keeps growing", names_cause=False),
    "unused_gpu": Kind("A GPU is not used"),
    "stalled": Kind("Training stalled", names_cause=False),
}


OPPORTUNITIES = {
    "full_precision": "The matrix products run in 32 bits",
    "padding": "Much of each batch is padding",
    "small_batch": "The batch is too small for the model",
    "frequent_evaluation": "Evaluation takes much of the time",
    "slow_attention": "Attention writes out its scores",
    "data_parallel": "DataParallel keeps its GPUs waiting",
    "debug_mode": "A debug mode is on",
    "oversubscribed_cpu": "There are more threads than cores",
}


def matters(kind: str, seconds: float, judged_s: float) -> bool:
    return judged_s > 0 and seconds >= max(KINDS[kind].min_share * judged_s, MIN_FINDING_S)
