"""The FLOPs of training a Hugging Face model on a batch, for the models on which a count holds.

The trainer's own count is 0.6 to 700 times the truth. Ours is that of PaLM (arXiv 2204.02311, appendix B).
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_FLOPS_PER_WEIGHT = 6  # a product and a sum, once forwards and twice backwards
_ATTENTION_PRODUCTS = 2  # queries with keys, and scores with values


class UnknownFlopsError(Exception):
    """Says why a count would not hold."""


@dataclass(frozen=True)
class DenseTransformer:
    """A text model in which each token passes once through each linear layer, and all of them are trained."""

    weights: int  # of the linear layers, the output's included
    attention_width: int
    attention_windows: list[int | None]  # each layer's, where it has one

    @classmethod
    def of(cls, model: Any) -> "DenseTransformer":
        """It reads the layers' sizes and not their tensors, so sharding changes nothing."""
        if reason := _why_not_dense(model):
            raise UnknownFlopsError(reason)
        config = model.config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
        return cls(
            weights=sum(_linear_weights(module) for module in model.modules()),
            attention_width=config.num_attention_heads * head_size,
            attention_windows=[window if "sliding" in kind else None for kind in kinds],
        )

    def flops(self, inputs: Any) -> float:
        """Padding is computed too, and so it counts."""
        shape: Any = getattr(inputs.get("input_ids"), "shape", ()) if isinstance(inputs, Mapping) else ()
        if len(shape) != 2:
            raise UnknownFlopsError("its batches have no `input_ids` of two dimensions")
        if "position_ids" in inputs and "attention_mask" not in inputs:
            raise UnknownFlopsError("its sequences are packed, and their lengths are on the GPU")
        sequences, length = shape
        keys = sum(min(window or length, length) for window in self.attention_windows)
        per_token = _FLOPS_PER_WEIGHT * (self.weights + _ATTENTION_PRODUCTS * self.attention_width * keys)
        return float(sequences * length * per_token)


def _why_not_dense(model: Any) -> str | None:
    config = getattr(model, "config", None)
    if not all(hasattr(config, name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")):
        return "it is not a plain transformer"
    if not all(parameter.requires_grad for parameter in model.parameters()):
        return "some of its weights are frozen"
    if any("expert" in name and isinstance(value, int) and value > 1 for name, value in vars(config).items()):
        return "each token passes through only some of its experts"
    if getattr(config, "is_encoder_decoder", False) or hasattr(config, "num_hidden_groups"):
        return "its layers see different numbers of tokens"
    if (getattr(model, "tp_size", None) or 1) > 1:
        return "ranks share each of its products"
    convolution = sys.modules["torch"].nn.modules.conv._ConvNd
    for module in model.modules():
        names = {name for name, _ in module.named_parameters(recurse=False)}
        if isinstance(module, convolution) or names - {"weight", "bias", "_flat_param"}:
            return f"it has a layer of the kind {type(module).__name__}"
    return None


def _linear_weights(module: Any) -> int:
    if isinstance(module, sys.modules["torch"].nn.Linear):
        return int(module.in_features * module.out_features)
    if type(module).__name__ == "Conv1D":  # GPT-2's name for a linear layer
        return int(module.nx * module.nf if hasattr(module, "nx") else module.weight.numel())
    return 0
