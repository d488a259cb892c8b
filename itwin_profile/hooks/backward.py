"""Shows the tensors from which backward passes start, for as long as it is asked to: one step of a job."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from itwin_profile import hooks

_ENTRY = "_engine_run_backward"  # in `torch.autograd`, from torch 2.3


def watch_backward(listener: Callable[[Any], None]) -> Callable[[], None]:
    """Call `listener`, which must not raise, after each pass. Returns the function that takes the wrapper away."""
    torch = sys.modules["torch"]
    if "backward" in hooks.disabled or (original := getattr(torch.autograd, _ENTRY, None)) is None:
        return lambda: None

    @functools.wraps(original)
    def run_and_tell(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(outputs, *args, **kwargs)
        listener(outputs)
        return gradients

    wrapper = run_and_tell
    if "torch._dynamo" in sys.modules:  # Inside a compiled step, these two would be compiled too.
        listener = torch.compiler.disable(listener)
        wrapper = torch.compiler.disable(run_and_tell, recursive=False)
    setattr(torch.autograd, _ENTRY, wrapper)

    def stop() -> None:
        if getattr(torch.autograd, _ENTRY) is wrapper:
            setattr(torch.autograd, _ENTRY, original)

    return stop
