"""The user's source files: which they are, and the text of a line without its secrets."""

import linecache
import os
import re
import sysconfig
from functools import lru_cache

from itwin_profile.common.text import encodable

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
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_THIS_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_ROOTS = (_STDLIB, _THIS_PACKAGE, sysconfig.get_path("scripts") + os.sep)


def source_of(filename: str, line: int) -> str:
    """String literals and comments may hold secrets, and are left out."""
    lines = lines_of(filename)
    return encodable(lines[line - 1].strip()[:_MAX_SOURCE_LENGTH]) if 0 < line <= len(lines) else ""


def lines_of(filename: str) -> list[str]:
    return _lines_without_literals("".join(linecache.getlines(filename)))


def describe_frame(filename: str, line: int, function: str) -> str:
    return encodable(f"{filename}:{line} in {function}")


def users_lines(stack: list[str]) -> list[tuple[str, int]]:
    """The file and line of each of the user's frames, in a stack of frames as `describe_frame` gives them."""
    frames = filter(None, (re.fullmatch(r"(.+):(\d+) in .*", frame) for frame in stack))
    return [(frame[1], int(frame[2])) for frame in frames if is_users_file(frame[1])]


def from_users_code(stack: list[str]) -> list[str]:
    """Without the frames that only started the script, and without our own."""
    first = next((depth for depth, frame in enumerate(stack) if users_lines([frame])), 0)
    return [frame for frame in stack[first:] if not frame.startswith(_THIS_PACKAGE)]


def is_generated(filename: str) -> bool:
    return _GENERATED.search(filename) is not None


@lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    if is_generated(filename):
        return False
    is_installed = os.path.normpath(filename).startswith(_LIBRARY_ROOTS) or "-packages/" in filename
    return not is_installed and not filename.endswith("/bin/itwin-profile")  # pipx links it from elsewhere.


def without_literals(source: str) -> str:
    def hide(found: re.Match[str]) -> str:
        return "" if found[0].startswith("#") else "\n".join(['"..."'] * (found[0].count("\n") + 1))

    return _LITERAL_OR_COMMENT.sub(hide, source)


@lru_cache(maxsize=32)
def _lines_without_literals(source: str) -> list[str]:
    """Only the whole file shows whether a line begins inside a string."""
    return without_literals(source).split("\n") if len(source) <= _MAX_FILE_LENGTH else []
