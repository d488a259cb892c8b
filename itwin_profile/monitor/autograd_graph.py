"""Reads how a step computes from its autograd graph. It looks at shapes and types, and at no tensor."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from itwin_profile.recording.computation import Computation

MAX_OPERATIONS = 20_000  # of one step. A language model of 32 layers has about 3,000.
_MIN_ATTENTION_LENGTH = 128
_MAX_SCORE_OPERATIONS = 12  # between a softmax and the products before and after it
_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32", "torch.float64": "fp64"}
_PRODUCT = re.compile(r"(Mm|Addmm|Bmm|Baddbmm)Backward")
_VIEW = re.compile(
    r"(T|View|UnsafeView|ReshapeAlias|Transpose|Permute|Expand|Slice|Select|Split|SplitWithSizes|Unbind|Squeeze"
    r"|Unsqueeze|Alias|AsStrided)Backward"
)
_BUILT_IN = re.compile(r"Backward\d+$|::")  # Any other node is a Python function, such as a compiled graph.
_HIDDEN = re.compile(r"(Cudnn|Miopen)RnnBackward")
# Autocast refuses the first, and hands the others 16 bits, for which CUDA lacks their kernels.
_FP32_ONLY = {
    "the binary cross entropy": re.compile(r"BinaryCrossEntropyBackward"),
    "torch.fft": re.compile(r"Fft[RC]2[RC]Backward"),
    "torch.linalg": re.compile(r"Linalg(Svd|Eig|Inv|Pinv|Cholesky|Solve|Lstsq|Qr|Lu|Det|Slogdet)\w*Backward"),
}


class _Node(NamedTuple):
    """One operation of the forward pass. An input that needs no gradient is None."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    inputs: list[Any]

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


def add_graph(computation: Computation, roots: Iterable[Any], tf32_in: Iterable[str]) -> None:
    """`tf32_in` has "products" and "convolutions" where torch lets them use TF32."""
    nodes = _read(roots, MAX_OPERATIONS - computation.operations)
    computation.backward_passes += 1
    computation.operations += len(nodes)
    computation.has_hidden_work |= computation.operations >= MAX_OPERATIONS
    names = {node.name for node in nodes.values()}
    found = {what for what, pattern in _FP32_ONLY.items() if any(map(pattern.match, names))}
    computation.fp32_only = sorted({*computation.fp32_only, *found})
    for node in nodes.values():
        if node.name.endswith("AccumulateGrad"):
            computation.weight_bytes += node.bytes
        elif not _VIEW.match(node.name):
            computation.activation_bytes += node.bytes
        if flops := _flops(node, nodes):
            precision = _PRECISIONS.get(str(node.dtype), "other")
            if precision == "fp32" and ("products" if _PRODUCT.match(node.name) else "convolutions") in tf32_in:
                precision = "tf32"
            computation.flops[precision] = computation.flops.get(precision, 0.0) + flops
        is_data_parallel = node.name in ("BroadcastBackward", "GatherBackward", "ScatterBackward")
        computation.is_data_parallel |= is_data_parallel
        computation.is_compiled |= node.name.startswith("CompiledFunction")
        is_plain = is_data_parallel or (_BUILT_IN.search(node.name) and not _HIDDEN.match(node.name))
        computation.has_hidden_work |= not is_plain
        if _PRODUCT.match(node.name):
            _add_scores(computation, node, nodes)


def _read(roots: Iterable[Any], limit: int) -> dict[Any, _Node]:
    nodes: dict[Any, _Node] = {}
    pending = list(roots)
    while pending and len(nodes) < limit:
        if (function := pending.pop()) is None or function in nodes or not (outputs := function._input_metadata):
            continue
        inputs = [each for each, _ in function.next_functions]
        shape = () if outputs[0].is_nested_tensor else tuple(outputs[0].shape)
        nodes[function] = _Node(function.name(), shape, outputs[0].dtype, inputs)
        pending += inputs
    return nodes


def _flops(node: _Node, nodes: dict[Any, _Node]) -> float:
    """Of the forward pass, and once more for each factor that gets a gradient."""
    is_convolution = node.name.startswith("ConvolutionBackward")
    if not (is_convolution or _PRODUCT.match(node.name)):
        return 0.0
    left, right = map(nodes.get, node.inputs[:2] if is_convolution else node.inputs[-2:])
    if is_convolution:
        depth = math.prod(right.shape) // max(node.shape[1], 1) if right else 0
    else:
        depth = left.shape[-1] if left and left.shape else right.shape[-2] if right and right.shape[1:] else 0
    return 2.0 * math.prod(node.shape) * depth * (1 + bool(left) + bool(right))


def _add_scores(computation: Computation, product: _Node, nodes: dict[Any, _Node]) -> None:
    """Plain attention is a product, a softmax and a product, with nothing between but work on the same matrix."""
    node = nodes.get(product.inputs[-2]) if product.name.startswith("Bmm") else None
    if node is None or min(node.shape[-2:], default=0) < _MIN_ATTENTION_LENGTH:
        return
    size, length = math.prod(node.shape), node.shape[-1]
    chain: list[_Node] = []
    while node is not None and len(chain) < 2 * _MAX_SCORE_OPERATIONS:
        chain.append(node)
        if _PRODUCT.match(node.name):
            if any("Softmax" in each.name for each in chain):
                computation.score_bytes += sum(each.bytes for each in chain if not _VIEW.match(each.name))
                computation.attention_length = max(computation.attention_length, length)
            return
        inputs = filter(None, map(nodes.get, node.inputs))
        node = next((each for each in inputs if math.prod(each.shape) == size), None)
