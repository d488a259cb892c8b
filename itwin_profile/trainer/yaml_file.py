"""Reads a YAML configuration, however it was saved, and refuses one that is broken or without bound."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from itwin_profile.common.redaction import redact
from itwin_profile.errors import ConfigError
from itwin_profile.trainer.interpolations import check_interpolations, names_in

MAX_BYTES = 1_000_000
_MAX_NODES = 10_000
_MAX_DEPTH = 50
_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(_\d+)*")
_WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_BELOW_HOME_OR_VARIABLE = re.compile(r"(~[\w.-]*|\$\w+)/|~$")


class Scalar(NamedTuple):
    """A number or a switch, and how it was typed. Only its key's type tells whether `1.10` is 1.1 or a name."""

    value: Any
    text: str


class YamlFile(NamedTuple):
    """Plain containers with `Scalar`s in them, and the top-level keys that a `${...}` refers to."""

    values: dict[str, Any]
    variables: set[str]


class _ScalarLoader(_LOADER):  # type: ignore[misc]
    """Gives a `Scalar` for all that has no quotes. It knows no octal numbers, numbers of base 60, or dates."""

    def construct_plain(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if node.tag.endswith(":str") and (node.style or self.resolve(yaml.ScalarNode, text, (True, False)) != node.tag):
            return text  # It has quotes, or the tag !!str.
        if text == "None":
            return None
        if _WHOLE_NUMBER.fullmatch(text):
            return Scalar(float(text) if node.tag.endswith(":float") else int(text), text)
        if _WITH_EXPONENT.fullmatch(text):
            return Scalar(float(text), text)
        if node.tag.endswith((":str", ":timestamp")) or ":" in text:
            return text
        return Scalar(_LOADER.yaml_constructors[node.tag](self, node), text)


for _kind in ("str", "int", "float", "bool", "timestamp"):
    _ScalarLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _ScalarLoader.construct_plain)


def load_yaml(path: Path, overrides: Sequence[str] = (), unresolved: Collection[str] = ()) -> YamlFile:
    """With `key=value` overrides applied and interpolations resolved. An `unresolved` key only shows that it is set."""
    data = _read_bytes(path)
    try:
        _check_size(data)
        _check_keys(yaml.compose(data, _LOADER))
        tree = yaml.load(data, _ScalarLoader)
        if not isinstance(tree, dict) or not tree:
            raise ConfigError("must hold `key: value` lines, as configs/quickstart.yaml does")
        changes = [_parse_override(override) for override in overrides]
        variables = names_in([tree, changes])
        tree.update({name: "set" for name in unresolved if tree.get(name) is not None})
        values, texts = (_resolved(tree, changes, form) for form in Scalar._fields)
    except ConfigError:
        raise
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"is not UTF-8 text (at byte {error.position}); save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = _hint(*["", *data.decode(errors="replace").splitlines(), "", ""][line : line + 2])
        raise ConfigError(f"line {line + 1} is not valid YAML: {error.problem}. {hint}") from None
    except OmegaConfBaseException as error:
        raise ConfigError(
            f"{error.full_key or 'a value'}: {str(error).splitlines()[0]}{_variable_hint(error)}"
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError, AssertionError, OSError) as error:
        raise ConfigError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    return YamlFile(_paired(values, texts), variables)


def _resolved(tree: dict[Any, Any], changes: list[tuple[str, Any]], form: str) -> Any:
    """OmegaConf holds only plain values, so it gets the file once with each field of `Scalar`."""
    config = OmegaConf.create(_in_form(tree, form))
    for key, value in changes:
        _apply(config, key, _in_form(value, form))
    check_interpolations(OmegaConf.to_container(config))
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _in_form(node: Any, form: str) -> Any:
    if isinstance(node, dict):
        return {_in_form(name, "value"): _in_form(child, form) for name, child in node.items()}
    if isinstance(node, list):
        return [_in_form(child, form) for child in node]
    return getattr(node, form) if isinstance(node, Scalar) else node


def _paired(value: Any, text: Any) -> Any:
    if isinstance(value, dict) and isinstance(text, dict):
        return {name: _paired(child, text.get(name, child)) for name, child in value.items()}
    if isinstance(value, list) and isinstance(text, list):
        return list(map(_paired, value, text))
    if isinstance(value, str) and isinstance(text, str):
        # A user's own class would else make a folder called `~`.
        return os.path.expanduser(os.path.expandvars(text)) if _BELOW_HOME_OR_VARIABLE.match(text) else text
    return Scalar(value, str(text)) if isinstance(value, int | float) else value


def _variable_hint(error: OmegaConfBaseException) -> str:
    missing = re.match(r"Interpolation key '(\w+)' not found", str(error))
    return f". For the variable, write ${{oc.env:{missing[1]}}}" if missing and missing[1] in os.environ else ""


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


def _parse_override(override: str) -> tuple[str, Any]:
    key, has_value, value = override.partition("=")
    if not has_value or not key.strip("+ "):
        raise ConfigError(f"the override '{redact(override)}' must have the form key=value")
    try:
        _check_size(value)
        return key.strip("+ "), yaml.load(value, _ScalarLoader)
    except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"the override of {key} is not valid: {str(error).splitlines()[0]}") from None


def _apply(config: DictConfig, key: str, value: Any) -> None:
    try:
        OmegaConf.update(config, key, value)
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise ConfigError(f"the override of {key} is not valid: {str(error).splitlines()[0]}") from None
