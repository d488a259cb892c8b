"""Counts each call of Hugging Face's `generate` as a step, with its sequences and its new tokens."""

import functools
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.hooks.library_calls import GENERATE, Function, wrap
from itwin_profile.monitor.phases import current_tracker
from itwin_profile.monitor.torch_devices import started_cuda
from itwin_profile.recording.steps import Basis

_MAX_READ_TOKENS = 100_000  # which take about 3 ms to read, where generating them takes many seconds


def follow_generation() -> None:
    wrap(GENERATE, _counting_tokens)


def _counting_tokens(generate: Function) -> Function:
    @functools.wraps(generate)
    def generate_and_count(model: Any, *args: Any, **kwargs: Any) -> Any:
        output = generate(model, *args, **kwargs)
        tracker = current_tracker()
        if tracker is not None and tracker.auto_steps is not None and not tracker.counter.is_training:
            with suppress_and_log("cannot count the generated tokens"):
                prompt = next(iter(args), kwargs.get("inputs", kwargs.get("input_ids")))
                sequences: Any = getattr(output, "sequences", output)
                tokens = _new_tokens(sequences, _prompt_length(model, prompt), _end_tokens(model, kwargs))
                tracker.count_step(Basis.GENERATION, len(sequences), tokens)
        return output

    return generate_and_count


def _prompt_length(model: Any, prompt: Any) -> int:
    """How much of each sequence was given. A decoder after an encoder begins with one token."""
    if model.config.is_encoder_decoder:
        return 1
    return 0 if prompt is None else int(prompt.shape[-1])


def _end_tokens(model: Any, options: dict[str, Any]) -> set[int]:
    config = options.get("generation_config") or model.generation_config
    ends = options.get("eos_token_id", config.eos_token_id)
    return {ends} if isinstance(ends, int) else set(ends or ())


def _new_tokens(sequences: Any, prompt_length: int, end_tokens: set[int]) -> int:
    """A sequence that ends early is padded. `generate` has just waited for the GPU, so reading them waits no more."""
    rows, length = sequences.shape[0], max(sequences.shape[-1] - prompt_length, 0)
    is_ready = not sequences.is_cuda or started_cuda().current_stream(sequences.device).query()
    if rows == 1 or not end_tokens or not is_ready or sequences.numel() > _MAX_READ_TOKENS:
        return int(rows * length)
    lengths = [
        next((count for count, token in enumerate(row[prompt_length:], 1) if token in end_tokens), length)
        for row in sequences.tolist()
    ]
    # Generation stops with its longest sequence. If none is that long, those tokens did not end it.
    return sum(lengths) if max(lengths) == length else int(rows * length)
