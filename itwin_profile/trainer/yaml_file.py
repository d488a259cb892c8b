"""Reads a YAML configuration, however it was saved, and refuses one that is broken or without bound."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from itwin_profile.common.redaction import redact
from itwin_profile.errors import ConfigError

MAX_BYTES = 1_000_000
_MAX_NODES = 10_000
_MAX_DEPTH = 50
_MAX_CHARACTERS = 1_000_000
_REFERENCE = re.compile(r"\$\{\s*([^${}:]*?)\s*\}")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_yaml(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Plain containers, with `key=value` overrides applied and interpolations resolved."""
    data = _read_bytes(path)
    try:
        _check_size(data)
        _check_keys(yaml.compose(data, _LOADER))
        config = OmegaConf.load(io.BytesIO(data))
        if not isinstance(config, DictConfig) or not config:
            raise ConfigError("must hold `key: value` lines, as configs/quickstart.yaml does")
        for override in overrides:
            _apply(config, override)
        _check_interpolations(OmegaConf.to_container(config))
        values: dict[str, Any] = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
    except ConfigError:
        raise
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"is not UTF-8 text (at byte {error.position}); save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = _hint(*["", *data.decode(errors="replace").splitlines(), "", ""][line : line + 2])
        raise ConfigError(f"line {line + 1} is not valid YAML: {error.problem}. {hint}") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or 'a value'}: {str(error).splitlines()[0]}") from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, AssertionError, OSError) as error:
        raise ConfigError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    return values


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        from difflib import get_close_matches

        close = get_close_matches(str(path), [str(file) for file in path.parent.glob("*.y*ml")], n=1)
        raise ConfigError("there is no such file." + (f" Did you mean {close[0]}?" if close else "")) from None
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError("is larger than 1 MB, too large for a configuration; keep data in a file of its own")
    return data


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


def _check_size(text: str | bytes) -> None:
    """Counts what the aliases would expand to, without expanding them."""
    sizes: dict[str, int] = {}
    open_nodes: list[tuple[str | None, int]] = []  # anchor, and the count when it opened
    count = 0
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor or "", _MAX_NODES if event.anchor in dict(open_nodes) else 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += (size := 1 + len(event.value) // 1000)
            sizes[event.anchor or ""] = size
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor or ""] = count - before
        if count > _MAX_NODES or len(open_nodes) > _MAX_DEPTH:
            raise ConfigError(
                f"expands to more than {_MAX_NODES:,} values or {_MAX_DEPTH} levels; check its anchors and aliases"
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
            sizes[id(value)] = own + _MAX_CHARACTERS // _MAX_NODES
            if own > 3 * _MAX_CHARACTERS:
                raise ConfigError("its ${...} interpolations expand without bound; check for values that repeat others")
        return sizes[id(value)]

    index(root)
    size(root)
