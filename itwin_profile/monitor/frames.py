"""`Frame`: one level of a stack, with its module, its line's text, and whether it is the user's own."""

import dis
import linecache
import os
import re
import sys
from collections.abc import Sequence
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from itwin_profile.common.source_lines import is_generated, is_users_file, source_of, without_literals
from itwin_profile.common.text import encodable

# Libraries wherever they lie, as when built from source. `datasets` is not here: users give that name to their files.
_LIBRARIES = {
    *("accelerate", "deepspeed", "ffcv", "jax", "lightning", "mlflow", "pytorch_lightning"),
    *("ray", "torch", "tqdm", "transformers", "triton", "wandb"),
}
_CALL = re.compile(r"(\w+)\s*\(")
_BYTES_PER_INSTRUCTION = 2

_first_with_name: dict[str, str] = {}


class CallText(NamedTuple):
    """A call as it is written."""

    function: str
    arguments: str


class Frame(NamedTuple):
    """One level of a stack."""

    code: CodeType
    line: int
    module: str = ""
    offset: int = -1  # of the instruction that is running

    @classmethod
    def of(cls, frame: FrameType, line: int | None = None) -> "Frame":
        return cls(frame.f_code, line or frame.f_lineno or 0, str(frame.f_globals.get("__name__", "")), frame.f_lasti)

    @property
    def name(self) -> str:
        """Such as `torch.serialization:save`. The user's modules go unnamed, so that none is taken for a library."""
        return f"{'' if self.is_users else self.module}:{self.code.co_name}"

    @property
    def is_users(self) -> bool:
        return is_users_file(self.code.co_filename) and self.module.partition(".")[0] not in _LIBRARIES

    @property
    def is_generated(self) -> bool:
        return is_generated(self.code.co_filename)

    @property
    def is_standard_library(self) -> bool:
        return self.module.partition(".")[0] in sys.stdlib_module_names and not self.is_users

    @property
    def location(self) -> str:
        return location_of(self.code.co_filename, self.line)

    @property
    def source(self) -> str:
        return source_of(self.code.co_filename, self.line)

    @property
    def calls(self) -> list[CallText]:
        """The call that it is making. Python 3.10 tells only the line, which may have several."""
        if (expression := self._expression()) is not None:
            return _last_call(without_literals(expression))
        line = without_literals(linecache.getline(self.code.co_filename, self.line))
        return [CallText(found[1], line[found.end() :].partition(")")[0]) for found in _CALL.finditer(line)]

    def in_same_loop(self, name: str) -> "Frame | None":
        """The line that uses `name`, in a loop that this frame is running."""
        if name not in self.code.co_names:
            return None
        instructions = list(dis.get_instructions(self.code))
        jumps = [each for each in instructions if "JUMP" in each.opname and isinstance(each.argval, int)]
        loops = [range(jump.argval, jump.offset) for jump in jumps if jump.argval <= self.offset < jump.offset]
        for each in instructions:
            if each.argval == name and any(each.offset in loop for loop in loops):
                line = next(line for start, end, line in self.code.co_lines() if start <= each.offset < end)
                return self._replace(line=line or 0, offset=each.offset)
        return None

    def _expression(self) -> str | None:
        if self.offset < 0 or not hasattr(self.code, "co_positions"):
            return None
        position: Any = next(islice(self.code.co_positions(), self.offset // _BYTES_PER_INSTRUCTION, None), [None])
        if None in position:
            return None
        first_line, last_line, start, end = position
        lines = [line.encode() for line in linecache.getlines(self.code.co_filename)[first_line - 1 : last_line]]
        return b"".join([*lines[:-1], lines[-1][:end]])[start:].decode(errors="replace") if lines else None


def location_of(filename: str, line: int) -> str:
    return f"{encodable(_short_name(filename))}:{line}"


def users_frame(frames: Sequence[Frame]) -> Frame:
    """The innermost of the user's own, or else the innermost."""
    return next((frame for frame in frames if frame.is_users), frames[0])


def _last_call(expression: str) -> list[CallText]:
    """That with which an expression ends, if any."""
    depth = 0
    for position in reversed(range(len(expression))):
        depth += {")": 1, "(": -1}.get(expression[position], 0)
        if depth == 0:
            name = re.search(r"\w+$", expression[:position])
            is_call = name is not None and expression[position] == "("
            return [CallText(name[0], expression[position + 1 : -1])] if name and is_call else []
    return []


def _short_name(filename: str) -> str:
    """A notebook's cell goes by its number. Of the user's files with one name, all but the first get their folder."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda name: None)(filename)
    if cell:
        return " ".join(cell)
    folder, name = os.path.split(filename)
    if not folder or not is_users_file(filename) or _first_with_name.setdefault(name, filename) == filename:
        return name
    return f"{os.path.basename(folder)}/{name}"
