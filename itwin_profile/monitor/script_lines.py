"""Finds, by their text, the user's lines that an opportunity is about. A line that is not the only such is left out."""

import re
import sys
from collections.abc import Iterator, Sequence

from itwin_profile.common.source_lines import is_users_file, lines_of, source_of
from itwin_profile.monitor.frames import Frame, location_of
from itwin_profile.recording.computation import CHOSEN_ATTENTION

_MAX_FILES = 100
_NEAR_LINES = 30
_PATTERNS = {
    "data_parallel": re.compile(r"(?<!\w)DataParallel\("),
    "debug_mode": re.compile(r"detect_anomaly\("),
    "oversubscribed_cpu": re.compile(r"\bset_num_threads\("),
    "slow_attention": re.compile(r"(?<!log_)softmax\("),
    CHOSEN_ATTENTION: re.compile(r"\b(sdpa?_kernel|enable_flash_sdp)\("),
}
_PRODUCT = re.compile(r" @ |\b(matmul|bmm|einsum)\(")
_FORWARD = re.compile(r"(?<![\w.])(self\.)?\w*(model|net|network|module)\(", re.IGNORECASE)
_EVALUATES = re.compile(r"(?<![a-z])(eval(uate|uation)?|valid(ate|ation)?|val|estimate_loss)(?![a-z])|^test$")
_EVALUATION_LOOPS = re.compile(
    r".*\.loops\.evaluation_loop:|transformers\.trainer:evaluate$|.*trainer:validation_epoch$"
)
_NO_GRAD = re.compile(r"with .*\b(no_grad|inference_mode)\(")
_MAX_BLOCK_LINES = 200


def find_lines(backward: Frame | None) -> dict[str, list[str]]:
    """For each kind, the location and the text. `backward` is the user's line that started a backward pass."""
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    own = [backward.code.co_filename] if backward else []
    own += [file for file in files if isinstance(file, str) and file.startswith("/") and is_users_file(file)]
    own = [file for file in dict.fromkeys(own) if file.endswith(".py") or file == own[0]][:_MAX_FILES]
    found = {kind: [match for file in own for match in _matches(kind, file)] for kind in _PATTERNS}
    places = {kind: own[0] for kind, own in found.items() if len(own) == 1 or (own and kind == CHOSEN_ATTENTION)}
    if backward is not None:
        places["full_precision"] = (backward.code.co_filename, _forward_line(backward))
    return {kind: [location_of(*place), source_of(*place)] for kind, place in places.items()}


def evaluation_line(frames: Sequence[Frame]) -> Frame | None:
    """The user's line at which a stack is in an evaluation: by a function's name, or in a block without gradients."""
    users = [depth for depth, frame in enumerate(frames) if frame.is_users]
    for depth in reversed(range(len(frames) if users else 0)):
        frame = frames[depth]
        if _EVALUATES.search(frame.code.co_name) if frame.is_users else _EVALUATION_LOOPS.match(frame.name):
            return frames[next((each for each in users if each > depth), users[-1])]
        if frame.is_users and (line := _evaluating_block(frame)):
            return frame._replace(line=line)
    return None


def _matches(kind: str, file: str) -> Iterator[tuple[str, int]]:
    lines = lines_of(file)
    for index in (index for index, line in enumerate(lines) if _PATTERNS[kind].search(line)):
        if kind != "slow_attention" or _PRODUCT.search(" ".join(lines[index : index + 4])):
            yield file, index + 1


def _forward_line(backward: Frame) -> int:
    lines = lines_of(backward.code.co_filename)
    numbers = range(
        min(backward.line, len(lines)), max(backward.line - _NEAR_LINES, backward.code.co_firstlineno - 1), -1
    )
    return next((number for number in numbers if _FORWARD.search(lines[number - 1])), backward.line)


def _evaluating_block(frame: Frame) -> int | None:
    """The line of the `with torch.no_grad()` around it, if the lines about there speak of an evaluation."""
    lines = lines_of(frame.code.co_filename)[: frame.line]
    indent = _indent(lines[-1]) if lines else 0
    for index in range(len(lines) - 2, max(len(lines) - _MAX_BLOCK_LINES, frame.code.co_firstlineno - 2), -1):
        if lines[index].strip() and _indent(lines[index]) < indent:
            indent = _indent(lines[index])
            if _NO_GRAD.search(lines[index]):
                return index + 1 if _EVALUATES.search(" ".join(lines[max(index - 2, 0) :])) else None
    return None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
