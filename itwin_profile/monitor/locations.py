"""Names what a stack is doing, and the user's own line that is responsible."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from itwin_profile.common.text import encodable
from itwin_profile.recording.lines import (
    BACKWARD,
    CHECKPOINTING,
    COMPILATION,
    DATA_LOADING,
    GRADIENT_HOOK,
    START_UP,
    TOP_LEVEL,
    WAITING_FOR_RANKS,
    CodeLocation,
)

# Matched against "<file>:<function>". The first cause with a matching frame anywhere in the stack wins.
_CAUSES = {
    COMPILATION: r"/torch/_dynamo/convert_frame\.py|/torch/_inductor/async_compile\.py|/triton/compiler/"
    # These two files also hold what runs the compiled code.
    r"|/torch/_inductor/compile_fx\.py:_?compile_fx|/triton_heuristics\.py:(precompile|autotune_to_one_config)$"
    r"|/torch/jit/_(script|trace)\.py:(script|trace)$|/jax/_src/compiler\.py",
    WAITING_FOR_RANKS: r"/torch/distributed/(distributed_c10d|c10d_logger)\.py|/horovod/torch/mpi_ops|/deepspeed/comm/",
    DATA_LOADING: r"/torch/utils/data/|/accelerate/data_loader\.py|/loops/fetchers\.py|/nvidia/dali/"
    r"|-packages/(datasets|webdataset)/",
    CHECKPOINTING: r"/torch/serialization\.py:_?(legacy_)?save$|/torch/distributed/checkpoint/|/safetensors/.*:save"
    r"|:_?save_(checkpoint|pretrained)$",
}
_PATTERNS = {cause: re.compile(pattern) for cause, pattern in _CAUSES.items()}
_LOGGING = re.compile(r"/(mlflow|wandb|tensorboardX?|logging|loggers|tqdm|comet_ml|neptune)/")
_COMPUTE = {
    BACKWARD: re.compile(r"/torch/(autograd/(?!profiler|grad_mode)|_tensor\.py:backward$)"),
    "optimizer step": re.compile(r"/torch/(optim/|nn/utils/clip_grad|amp/grad_scaler)"),
    "forward pass": re.compile(r"/torch/(nn|amp|_inductor|_functorch|fx)/|/c[a-z2-7]{51}\.py:|^<eval_with_key>"),
}
# These have no Python frame, so only the calling line shows them.
_WAITS_FOR_GPU = re.compile(r"\.(item|cpu|tolist|synchronize|block_until_ready)\(")
_WAITING_FUNCTIONS = {"item", "cpu", "tolist", "synchronize", "block_until_ready", "__float__", "__bool__"}
_WRAPPERS = re.compile(r"/(tqdm/|contextlib\.py|torch/utils/_contextlib\.py|itwin_profile/(monitor|hooks)/)")
# What calls the user's own autograd functions and optimisers.
_CALLERS = {
    BACKWARD: re.compile(r"/torch/autograd/function\.py"),
    "optimizer step": re.compile(r"/torch/optim/optimizer\.py:wrapper$"),
}
_AUTOGRAD_ENGINE = re.compile(r"/torch/autograd/(graph|__init__)\.py|/torch/utils/hooks\.py")
_LITERAL_OR_COMMENT = re.compile(
    r"""("{3}|'{3})(?:\\.|[^\\])*?(?:\1|\Z)|(["'])(?:\\.|(?!\2)[^\\\n])*\2?|#[^\n]*""", re.DOTALL
)
_MAX_FILE_LENGTH = 1_000_000  # A longer file is generated, and reading it would hold up training.
_MAX_SOURCE_LENGTH = 160
# Code that a compiler or `exec` made. Inductor and Triton name their files by hash, in a folder that users can move.
_GENERATED = re.compile(
    r"^<(?!stdin>|console>|cell |ipython-input-|python-input-|command-)|/torchinductor_|/c[a-z2-7]{51}\.py$"
    r"|/\.triton/|/torch_compile_(cache|debug)/|/__autograph_generated_file|/_remote_module_non_scriptable\.py$"
)
_RESUMED_FUNCTION = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")  # after a graph break
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_THIS_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_ROOTS = (_STDLIB, _THIS_PACKAGE, sysconfig.get_path("scripts") + os.sep)
_first_with_name: dict[str, str] = {}


class Frame(NamedTuple):
    """One level of a stack."""

    code: CodeType
    line: int

    @property
    def name(self) -> str:
        return f"{self.code.co_filename}:{self.code.co_name}"

    @property
    def location(self) -> str:
        return f"{encodable(_short_name(self.code.co_filename))}:{self.line}"

    @property
    def source(self) -> str:
        """The line's text. String literals and comments may hold secrets, and are left out."""
        lines = _without_literals("".join(linecache.getlines(self.code.co_filename)))
        return encodable(lines[self.line - 1].strip()[:_MAX_SOURCE_LENGTH]) if 0 < self.line <= len(lines) else ""


@lru_cache(maxsize=32)
def _without_literals(source: str) -> list[str]:
    """A file's lines. Only the whole file shows whether a line begins inside a string."""

    def hide(found: re.Match[str]) -> str:
        return "" if found[0].startswith("#") else "\n".join(['"..."'] * (found[0].count("\n") + 1))

    return _LITERAL_OR_COMMENT.sub(hide, source).split("\n") if len(source) <= _MAX_FILE_LENGTH else []


def _short_name(filename: str) -> str:
    """A notebook's cell goes by its number. Of the user's files with one name, all but the first get their folder."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda name: None)(filename)
    if cell:
        return " ".join(cell)
    folder, name = os.path.split(filename)
    if not folder or not _is_users(filename) or _first_with_name.setdefault(name, filename) == filename:
        return name
    return f"{os.path.basename(folder)}/{name}"


@lru_cache(maxsize=4096)
def _is_users(filename: str) -> bool:
    if _GENERATED.search(filename):
        return False
    is_installed = os.path.normpath(filename).startswith(_LIBRARY_ROOTS) or "-packages/" in filename
    return not is_installed and not filename.endswith("/bin/itwin-profile")  # pipx links it from elsewhere.


@lru_cache(maxsize=8192)
def _cause_of(frame_name: str) -> str | None:
    return next((cause for cause, pattern in _PATTERNS.items() if pattern.search(frame_name)), None)


def users_frame(frames: Sequence[Frame]) -> Frame:
    """The innermost of the user's own, or else the innermost."""
    return next((frame for frame in frames if _is_users(frame.code.co_filename)), frames[0])


def describe_failure(error: BaseException | None) -> dict[str, str] | None:
    """Its type, and the user's line that it came from. Its message may hold secrets or data, and is left out."""
    if error is None or error.__traceback__ is None:
        return None
    frame = users_frame(
        [Frame(frame.f_code, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
    )
    return {"error": type(error).__name__, "location": frame.location, "source": frame.source}


def classify(frames: Sequence[Frame]) -> CodeLocation:
    """`frames` run from the innermost outwards."""
    waits = next((depth for depth, frame in enumerate(frames[:-1]) if frame.code.co_name not in _WAITING_FUNCTIONS), 0)
    frames = frames[waits:]  # A wait counts for the line that asked for it.
    users = [depth for depth, frame in enumerate(frames) if _is_users(frame.code.co_filename)]
    own_depth = users[0] if users else _nearest_to_users(frames)
    own, called = frames[own_depth], frames[: own_depth if users else None]
    if any(frame.code.co_filename.startswith("<frozen importlib") for frame in called):
        return CodeLocation("host", START_UP, own.location)
    causes = [_cause_of(frame.name) for frame in frames]
    for cause in _CAUSES:
        if depths := [depth for depth, each in enumerate(causes) if each == cause]:
            activity = "collective" if cause == WAITING_FOR_RANKS else "host"
            location = _direct_caller(frames, depths, users) or own.location
            return CodeLocation(activity, cause, location, own.location if own.location != location else "")

    function = TOP_LEVEL if own.code.co_name == "<module>" else _RESUMED_FUNCTION.sub(r"\1", own.code.co_name)
    innermost = frames[0]
    if waits or _WAITS_FOR_GPU.search(linecache.getline(innermost.code.co_filename, innermost.line)):
        return CodeLocation("gpu_wait", function, own.location)
    is_in_model = any("/torch/nn/modules/module.py" in frame.name for frame in frames[own_depth:])
    for frame in called:  # The innermost library decides: MLflow's autologging, say, wraps all of training.
        if _LOGGING.search(frame.name):
            return CodeLocation("host", "logging", own.location)
        for name, pattern in _COMPUTE.items():
            if pattern.search(frame.name):
                return CodeLocation("compute", function if is_in_model else name, own.location)
    caller = next((frame for depth, frame in enumerate(frames) if depth > own_depth and depth not in users), own)
    if _AUTOGRAD_ENGINE.search(caller.name):
        return CodeLocation("host", GRADIENT_HOOK, own.location)
    for name, pattern in _CALLERS.items():
        if pattern.search(caller.name):
            return CodeLocation("compute", name, own.location)
    return CodeLocation("compute" if is_in_model else "host", function, own.location)


def _nearest_to_users(frames: Sequence[Frame]) -> int:
    """Where all code is installed: the depth of whatever called torch or the standard library."""

    def remoteness(depth: int) -> tuple[bool, bool, bool]:
        name = frames[depth].code.co_filename
        is_passed_through = "/torch/" in name or bool(_WRAPPERS.search(name))
        return bool(_GENERATED.search(name)), is_passed_through, name.startswith(_STDLIB) and "-packages/" not in name

    return min(range(len(frames)), key=remoteness)


def _direct_caller(frames: Sequence[Frame], cause_depths: list[int], users: list[int]) -> str | None:
    """The user's line that called the library, unless a framework did: `trainer.fit()` tells nobody anything."""
    library_depths = [depth for depth in cause_depths if depth not in users]
    for depth in range(max(library_depths, default=len(frames)) + 1, len(frames)):
        if depth in users:
            return frames[depth].location
        if not _WRAPPERS.search(frames[depth].name):
            break
    return None
