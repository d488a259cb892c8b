"""When a figure is worth a reader's time. Every finding and every view uses these, so that none contradicts another.

They are judgements, set so that the healthy jobs of the tests and benchmarks get no finding.
`common/kinds.py` has what each kind of finding must cost.
"""

BUSY_ENOUGH_PERCENT = 85  # From here on a GPU is called busy. Any job leaves some gaps between kernels.
NOTED_SHARE = 0.05  # Waiting or unmeasured time is mentioned from this share of a span on.
LISTED_SHARE = 0.02  # A cause is named in the verdict from this share of the run on.
LOW_TENSOR_PERCENT = 30  # Two jobs on H100s that both read 100% busy had 11% and 58%.

MIN_JUDGED_S = 3.0  # A shorter job shows no trend.

# For the start-up, and for what follows the last step:
MIN_STAGE_SHARE = 0.3  # of the run
MIN_STAGE_S = 5.0
MIN_IMPORTS_S = 60.0  # Every job imports its libraries, so that alone must take very long.

MIN_CLOCK_LOSS = 0.03  # A throttled GPU that loses less is within what its boost varies by.
MAX_SPEEDUP = 20.0  # Beyond it, too little of the GPU's work was seen to say how long that takes.
MIN_COPY_BYTES_PER_S = 1e8  # A tenth of what one lane of PCIe 3 carries. No copy to a GPU is slower.
