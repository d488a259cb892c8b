"""Names what a stack is doing, and the user's own line that is responsible."""

import re
from collections.abc import Sequence
from functools import lru_cache

from itwin_profile.monitor.frames import Frame
from itwin_profile.recording.lines import (
    BACKWARD,
    CHECKPOINTING,
    COMPILATION,
    COPY_FROM_GPU,
    COPY_TO_GPU,
    DATA_LOADING,
    GRADIENT_HOOK,
    LOGGING,
    START_UP,
    TOP_LEVEL,
    WAITING_FOR_OTHERS,
    WAITING_FOR_RANKS,
    CodeLocation,
)

# Each pattern is matched against the start of "<module>:<function>".
# The first cause with a matching frame anywhere in the stack wins.
_CAUSES = {
    COMPILATION: re.compile(
        r"torch\._dynamo\.convert_frame:|torch\._inductor\.async_compile:|triton\.compiler\b"
        # These two modules also hold what runs the compiled code.
        r"|torch\._inductor\.compile_fx:_?compile_fx|torch\..*\.triton_heuristics:(precompile|autotune_to_one_config)$"
        r"|torch\.jit\._(script|trace):(script|trace)$|jax\._src\.(compiler:|interpreters\.(mlir|partial_eval):)"
    ),
    WAITING_FOR_RANKS: re.compile(
        r"torch\.distributed\.(distributed_c10d|c10d_logger):|horovod\.torch\.mpi_ops:|deepspeed\.comm\b"
    ),
    DATA_LOADING: re.compile(
        r"(torch\.utils\.data|accelerate\.data_loader|.*\.loops\.fetchers|nvidia\.dali|datasets|webdataset"
        r"|ray\.data|ffcv|torchdata|streaming|litdata|grain)[.:]"
    ),
    CHECKPOINTING: re.compile(
        r"torch\.serialization:_?(legacy_)?save$|torch\.distributed\.checkpoint\b|safetensors\b.*:save"
        r"|.*:_?save_(checkpoint|pretrained)$"
    ),
}
_LOGGING = re.compile(
    r"(mlflow|wandb|tensorboardX?|torch\.utils\.tensorboard|logging|[\w.]*\.loggers|tqdm|comet_ml|neptune)[.:]"
)
_COMPUTE = {
    BACKWARD: re.compile(r"torch\.autograd(:|\.(?!profiler|grad_mode))|torch\._tensor:backward$"),
    "optimizer step": re.compile(r"torch\.(optim\.|nn\.utils\.clip_grad:|amp\.grad_scaler:)"),
    "forward pass": re.compile(r"torch\.(nn|amp|_inductor|_functorch|fx)[.:]"),
}
# What calls the user's own autograd functions and optimisers.
_CALLERS = {
    BACKWARD: re.compile(r"torch\.autograd\.function:"),
    "optimizer step": re.compile(r"torch\.optim\.optimizer:wrapper$"),
}
_AUTOGRAD_ENGINE = re.compile(r"torch\.autograd(\.graph)?:|torch\.utils\.hooks:")
_WRAPPERS = re.compile(r"(tqdm|contextlib|torch\.utils\._contextlib|itwin_profile\.(monitor|hooks))[.:]")
_BLOCKING = re.compile(
    r"(threading|queue|subprocess|multiprocessing\.(connection|popen_\w+|synchronize|queues)|asyncio\.base_events):"
)

_WAITING_FUNCTIONS = {"item", "cpu", "tolist", "synchronize", "block_until_ready", "__float__", "__bool__"}
# These have no Python frame, so only the calling line shows them. NumPy's `tolist` is work, so that is not here.
_GPU_WAITS = {"item", "synchronize", "block_until_ready"}
_ONLY_CONVERTS = re.compile(r"\s*(dtype\b|memory_format\b|[\w.]*dtype\s*$|torch\.(?!device|cuda)\w+\s*$)")
_NAMES_DEVICE = re.compile(r"\bdevice\s*=")
_TAKES_FROM_QUEUE = re.compile(r"\s*($|timeout\b|block\b)")  # A dict's `get` has a key.
_RESUMED_FUNCTION = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")  # after a graph break


def classify(frames: Sequence[Frame]) -> CodeLocation:
    """`frames` run from the innermost outwards."""
    waits = next((depth for depth, frame in enumerate(frames[:-1]) if frame.code.co_name not in _WAITING_FUNCTIONS), 0)
    frames = frames[waits:]  # A wait counts for the line that asked for it.
    users = [depth for depth, frame in enumerate(frames) if frame.is_users]
    own_depth = users[0] if users else _nearest_to_users(frames)
    own, called = frames[own_depth], frames[: own_depth if users else None]
    if any(frame.code.co_filename.startswith("<frozen importlib") for frame in called):
        return CodeLocation("host", START_UP, own.location)
    copy = None if waits else _copy_direction(frames[0])
    site = _library_work(frames, users, own)
    # A framework's loader may also copy its batches. What a Dataset does is loading, whatever it is.
    is_frameworks_copy = copy and not any(frame.name.startswith("torch.utils.data.") for frame in frames)
    if site is not None and not (site.cause == DATA_LOADING and is_frameworks_copy):
        return site
    if copy is not None:
        return CodeLocation("copy", copy, own.location)
    function = TOP_LEVEL if own.code.co_name == "<module>" else _RESUMED_FUNCTION.sub(r"\1", own.code.co_name)
    if waits or any(call.function in _GPU_WAITS for call in frames[0].calls):
        return CodeLocation("gpu_wait", function, own.location)
    if users and _iterates_over_library(called):
        return CodeLocation("host", DATA_LOADING, own.location)
    return _own_work(frames, called, own_depth, function)


def is_blocked(frames: Sequence[Frame]) -> bool:
    """Whether a stack only waits for another thread or process."""
    innermost = next((frame for frame in frames if frame.module != "selectors"), frames[0])
    if _BLOCKING.match(innermost.name):
        return True
    return any(
        call.function in ("acquire", "waitpid") or (call.function == "get" and _TAKES_FROM_QUEUE.match(call.arguments))
        for call in innermost.calls
    )


def _copy_direction(frame: Frame) -> str | None:
    for function, arguments in frame.calls:
        if function == "cpu":
            return COPY_FROM_GPU
        if function == "cuda" or (function == "to" and not _ONLY_CONVERTS.match(arguments)):
            return COPY_TO_GPU
        if function in ("tensor", "as_tensor") and _NAMES_DEVICE.search(arguments):
            return COPY_TO_GPU
    return None


@lru_cache(maxsize=8192)
def _cause_of(frame_name: str) -> str | None:
    return next((cause for cause, pattern in _CAUSES.items() if pattern.match(frame_name)), None)


def _library_work(frames: Sequence[Frame], users: list[int], own: Frame) -> CodeLocation | None:
    causes = [_cause_of(frame.name) for frame in frames]
    for cause in _CAUSES:
        if depths := [depth for depth, each in enumerate(causes) if each == cause]:
            activity = "collective" if cause == WAITING_FOR_RANKS else "host"
            location = _direct_caller(frames, depths, users) or own.location
            return CodeLocation(activity, cause, location, own.location if own.location != location else "")
    return None


def _iterates_over_library(called: Sequence[Frame]) -> bool:
    """Whether the user's loop is taking its next item from a library, perhaps through a progress bar."""
    outermost = next((frame for frame in reversed(called) if not _WRAPPERS.match(frame.name)), None)
    if outermost is None or outermost.is_standard_library or outermost.module.startswith("torch."):
        return False
    return outermost.code.co_name in ("__iter__", "__next__") or called[-1].name == "tqdm.std:__iter__"


def _own_work(frames: Sequence[Frame], called: Sequence[Frame], own_depth: int, function: str) -> CodeLocation:
    own = frames[own_depth]
    is_in_model = any(frame.module == "torch.nn.modules.module" for frame in frames[own_depth:])
    for frame in called:  # The innermost library decides: MLflow's autologging, say, wraps all of training.
        if _LOGGING.match(frame.name):
            return CodeLocation("host", LOGGING, own.location)
        for name, pattern in _COMPUTE.items():
            if pattern.match(frame.name) or (name == "forward pass" and _is_compiled_graph(frame)):
                return CodeLocation("compute", function if is_in_model else name, own.location)
    if is_blocked(frames):
        return CodeLocation("wait", WAITING_FOR_OTHERS, own.location)
    caller = next((frame for frame in frames[own_depth + 1 :] if not frame.is_users), own)
    if _AUTOGRAD_ENGINE.match(caller.name):
        return CodeLocation("host", GRADIENT_HOOK, own.location)
    for name, pattern in _CALLERS.items():
        if pattern.match(caller.name):
            return CodeLocation("compute", name, own.location)
    return CodeLocation("compute" if is_in_model else "host", function, own.location)


def _is_compiled_graph(frame: Frame) -> bool:
    return frame.code.co_filename.startswith("<eval_with_key>")


def _nearest_to_users(frames: Sequence[Frame]) -> int:
    """Where all code is installed: the depth of whatever called torch or the standard library."""

    def remoteness(depth: int) -> tuple[bool, bool, bool]:
        frame = frames[depth]
        is_passed_through = frame.module.partition(".")[0] == "torch" or bool(_WRAPPERS.match(frame.name))
        return frame.is_generated, is_passed_through, frame.is_standard_library

    return min(range(len(frames)), key=remoteness)


def _direct_caller(frames: Sequence[Frame], cause_depths: list[int], users: list[int]) -> str | None:
    """The user's line that called the library, unless a framework did: `trainer.fit()` tells nobody anything."""
    library_depths = [depth for depth in cause_depths if depth not in users]
    for depth in range(max(library_depths, default=len(frames)) + 1, len(frames)):
        if depth in users:
            return frames[depth].location
        if not _WRAPPERS.match(frames[depth].name):
            break
    return None
