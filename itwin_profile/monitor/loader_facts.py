"""How a DataLoader is set up, and so which changes to it are safe."""

import functools
import multiprocessing
import sys
import traceback
from types import CodeType
from typing import Any

from itwin_profile.common.log import log_error
from itwin_profile.hooks.library_calls import SET_LOADER_OPTION, Function, wrap
from itwin_profile.monitor.batches import tensors_of
from itwin_profile.monitor.frames import Frame
from itwin_profile.recording.steps import LoaderFacts

_PARTS = ("dataset", "sampler", "batch_sampler")
_MAX_REMEMBERED_PARTS = 300
_MAX_CONSTRUCTORS = 6  # frames between the user's line and the loader's own `__init__`
_SELF_SHARDING = ("datasets.", "webdataset.", "streaming.", "litdata.", "torch.utils.data.datapipes.")
_MAX_METHODS = 200

# An iterator does not know its loader, but has its parts. Each id gives the line that built a loader with that part.
_built_at: dict[int, Frame] = {}


def follow_construction() -> None:
    """A wrapper of `__init__` would move the line that torch's warnings name."""
    wrap(SET_LOADER_OPTION, _noting_line)


def describe_loader(iterator: Any, batch: Any) -> LoaderFacts:
    dataset, tensors = iterator._dataset, tensors_of(batch)
    is_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    line = _built_at.get(id(iterator._index_sampler)) or _built_at.get(id(dataset))
    names = _names_used_by(dataset)
    return LoaderFacts(
        workers=iterator._num_workers,
        is_persistent=bool(iterator._persistent_workers),
        pins=bool(iterator._pin_memory),
        built_at=line.location if line else None,
        repeats_in_workers=is_stream and not _shards_itself(dataset, names),
        uses_cuda=any(tensor.is_cuda for tensor in tensors) or "cuda" in names,
        changes_between_epochs=is_stream or hasattr(dataset, "set_epoch"),
        forks=multiprocessing.get_start_method(allow_none=True) in (_default_start_method(), "fork"),
    )


def _default_start_method() -> str | None:
    """What an unset start method gives where it means a fork."""
    return None if multiprocessing.get_all_start_methods()[0] == "fork" else "fork"


def _shards_itself(dataset: Any, names: set[str]) -> bool:
    return "get_worker_info" in names or any(
        kind.__module__.startswith(_SELF_SHARDING) for kind in type(dataset).__mro__
    )


def _names_used_by(dataset: Any) -> set[str]:
    """In the methods that a worker would run."""
    methods = [value for kind in type(dataset).__mro__ for name, value in vars(kind).items() if name != "__init__"]
    codes = [method.__code__ for method in methods[:_MAX_METHODS] if hasattr(method, "__code__")]
    codes += [inner for code in codes for inner in code.co_consts if isinstance(inner, CodeType)]
    return {name for code in codes for name in code.co_names}


def _noting_line(set_attribute: Function) -> Function:
    @functools.wraps(set_attribute)
    def set_and_note(loader: Any, name: str, value: Any) -> None:
        set_attribute(loader, name, value)
        if name in _PARTS and value is not None:
            try:
                _note_line(value)
            except Exception as error:
                log_error("cannot tell where a DataLoader is built", error)

    return set_and_note


def _note_line(part: Any) -> None:
    """A loader that a framework builds has no line of the user's."""
    for _, (caller, _) in zip(range(_MAX_CONSTRUCTORS), traceback.walk_stack(sys._getframe(2)), strict=False):
        if (frame := Frame.of(caller)).is_users:
            if any("Loader" in call.function for call in frame.calls):
                _built_at[id(part)] = frame
            break
    if len(_built_at) > _MAX_REMEMBERED_PARTS:
        del _built_at[next(iter(_built_at))]
