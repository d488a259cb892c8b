"""Reads a YAML configuration, however it was saved, and refuses one that is broken or without bound."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from itwin_profile.errors import ConfigError
from itwin_profile.redaction import redact

MOST_BYTES = 1_000_000
_MOST_NODES, _MOST_DEPTH, _MOST_CHARACTERS = 10_000, 50, 1_000_000
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8-sig",
}  # fmt: skip
_REFERENCE = re.compile(r"\$\{\s*([^${}:]*?)\s*\}")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_yaml(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Plain containers, with `key=value` overrides applied and interpolations resolved."""
    text = _read_text(path)
    try:
        _check_size(text)
        _check_keys(yaml.compose(text, _LOADER))
        config = OmegaConf.create(text)
        if not isinstance(config, DictConfig) or not config:
            raise ConfigError("must hold `key: value` lines, as configs/quickstart.yaml does")
        for override in overrides:
            _apply(config, override)
        _check_interpolations(OmegaConf.to_container(config))
        values: dict[str, Any] = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = _hint(*["", *text.split("\n"), ""][line : line + 2])
        raise ConfigError(f"line {line + 1} is not valid YAML: {error.problem}. {hint}") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or 'a value'}: {str(error).splitlines()[0]}") from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, AssertionError, OSError) as error:
        raise ConfigError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    return values


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        from difflib import get_close_matches

        close = get_close_matches(str(path), [str(each) for each in path.parent.glob("*.y*ml")], n=1)
        raise ConfigError("there is no such file." + (f" Did you mean {close[0]}?" if close else "")) from None
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ConfigError("is larger than 1 MB, too large for a configuration; keep data in a file of its own")
    encoding = next((name for mark, name in _ENCODINGS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:  # UTF-16 with no mark
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"line {line} is not {encoding.upper()} text; save the file as UTF-8") from None


def _hint(previous: str, line: str) -> str:
    if "\t" in line:
        return "Indent with spaces, not tabs."
    if "\N{NO-BREAK SPACE}" in line or "\N{NO-BREAK SPACE}" in previous:
        return "There is a no-break space, as text copied from a web page has: type an ordinary one."
    if line.startswith("```"):
        return "Remove the ``` lines around the text."
    if "\\" in line and '"' in line:
        return "Put Windows paths in single quotes."
    return "Check the indentation, colons and quotes there and on the line before."


def _check_size(text: str) -> None:
    """Counts what the aliases would expand to, without expanding them."""
    sizes: dict[str, int] = {}
    open_nodes: list[tuple[str | None, int]] = []  # anchor, and the count when it opened
    count = 0
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor or "", _MOST_NODES if event.anchor in dict(open_nodes) else 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += (size := 1 + len(event.value) // 1000)
            sizes[event.anchor or ""] = size
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor or ""] = count - before
        if count > _MOST_NODES or len(open_nodes) > _MOST_DEPTH:
            raise ConfigError(
                f"expands to more than {_MOST_NODES:,} values or {_MOST_DEPTH} levels; check its anchors and aliases"
            )


def _check_keys(node: Any, where: str = "") -> None:
    if isinstance(node, yaml.SequenceNode):
        for index, child in enumerate(node.value):
            _check_keys(child, f"{where}{index}.")
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, child in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise ConfigError(f"{where}{name} is given twice, on lines {lines[name]} and {line}; remove one")
            lines[name] = line
            _check_keys(child, f"{where}{name}.")


def _apply(config: DictConfig, override: str) -> None:
    key, has_value, value = override.partition("=")
    if not has_value or not key.strip("+ "):
        raise ConfigError(f"the override '{redact(override)}' must have the form key=value")
    try:
        _check_size(value)
        config.merge_with_dotlist([f"{key.strip('+ ')}={value}"])
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise ConfigError(f"the override of {key} is not valid: {str(error).splitlines()[0]}") from None


def _check_interpolations(root: Any) -> None:
    """Bounds what `${...}` would expand to. A reference is costed as the largest value of that name."""
    by_name: dict[str, list[Any]] = {}

    def index(value: Any) -> None:
        children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for name, child in children:
            by_name.setdefault(str(name), []).append(child)
            index(child)

    sizes: dict[int, int] = {}

    def size(value: Any) -> int:
        if id(value) not in sizes:
            sizes[id(value)] = 0  # OmegaConf reports a cycle itself.
            if isinstance(value, dict | list):
                own = sum(map(size, value.values() if isinstance(value, dict) else value))
            else:
                text = str(value)
                if re.search(r"\$\{[^}:]*\$\{", text):
                    raise ConfigError(f"'{text[:60]}' builds a key from another interpolation, which is not supported")
                names = [re.split(r"[.\[]", path.rstrip("]"))[-1] for path in _REFERENCE.findall(text)]
                names += [path.split(".")[-1] for path in re.findall(r"\$\{oc\.(?:select|dict\.\w+):\s*([\w.]+)", text)]
                own = len(text) + sum(max(map(size, by_name.get(name, [""]))) for name in names)
            sizes[id(value)] = own + _MOST_CHARACTERS // _MOST_NODES
            if own > 3 * _MOST_CHARACTERS:
                raise ConfigError("its ${...} interpolations expand without bound; check for values that repeat others")
        return sizes[id(value)]

    index(root)
    size(root)
