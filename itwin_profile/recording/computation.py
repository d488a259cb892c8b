"""What a recording holds of how a job computes."""

from dataclasses import dataclass, field

CHOSEN_ATTENTION = "chosen_attention"  # among the `lines`: the script picks its kernel of attention itself


@dataclass
class Computation:
    """What the autograd graphs of one early step showed, and torch's settings then. Amounts are of that whole step."""

    flops: dict[str, float] = field(default_factory=dict)  # of products and convolutions, both ways, by precision
    weight_bytes: float = 0.0  # once for each backward pass
    activation_bytes: float = 0.0
    score_bytes: float = 0.0  # of the activations that are attention scores
    attention_length: int = 0
    operations: int = 0
    backward_passes: int = 0
    is_compiled: bool = False
    has_hidden_work: bool = False  # in nodes that do not show what they compute
    is_data_parallel: bool = False
    forbids_tf32: bool = False  # The script has asked for full precision.
    fp32_only: list[str] = field(default_factory=list)  # its operations that raise under autocast, or on 16 bits
    has_bf16: bool = False  # whether it is on an NVIDIA card from Ampere on
    debug_modes: list[str] = field(default_factory=list)
    threads: int = 0
    cores: float = 1.0
    lines: dict[str, list[str]] = field(default_factory=dict)  # for a kind of opportunity: the location and its text
    # Since the first steps:
    evaluation_s: dict[str, float] = field(default_factory=dict)  # by the line that calls it
    queued_cores: float = 0.0  # the mean number of its threads that could run, and had no core

    @property
    def precision(self) -> str | None:
        """That of most of its arithmetic."""
        return max(self.flops, key=lambda name: self.flops[name], default=None)
