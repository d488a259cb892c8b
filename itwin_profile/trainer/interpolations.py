"""What a file's `${...}` refer to, and a bound on what they expand to. OmegaConf sets none."""

import re
from collections.abc import Iterator
from typing import Any

from itwin_profile.errors import ConfigError

# OmegaConf's parser takes about a millisecond for each, and far more where they nest.
_MAX_INTERPOLATIONS = 2000
_MAX_IN_ONE_VALUE = 50
_MAX_CHARACTERS = 3_000_000
_VALUE_COST, _REFERENCE_COST = 100, 300  # in characters, for their time
_COMPUTED_KEY = re.compile(r"\$\{(\s*oc\.(select|deprecated|dict\.\w+)\s*:[^,}]*|[^}:]*)\$\{")


def names_in(tree: Any) -> set[str]:
    """The top-level keys that are referred to. It refuses more interpolations than OmegaConf parses in good time."""
    texts = [text for text in _texts_in(tree) if "${" in text]
    counts = [text.count("${") for text in texts]
    if sum(counts) > _MAX_INTERPOLATIONS or max(counts, default=0) > _MAX_IN_ONE_VALUE:
        raise ConfigError(
            f"has over {_MAX_INTERPOLATIONS:,} ${{...}} interpolations, or {_MAX_IN_ONE_VALUE} in one value"
        )
    return {path[0] for text in texts for path in _paths_in(text)}


def check_interpolations(root: Any) -> None:
    """A reference is costed as the largest value of that name."""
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
                if _COMPUTED_KEY.search(text):
                    raise ConfigError(f"'{text[:60]}' builds a key from another interpolation, which is not supported")
                referred = (by_name[path[-1]] for path in _paths_in(text) if path[-1] in by_name)
                own = len(text) + sum(_REFERENCE_COST + max(map(size, values)) for values in referred)
            sizes[id(value)] = own + _VALUE_COST
            if own > _MAX_CHARACTERS:
                raise ConfigError("its ${...} interpolations expand without bound; check for values that repeat others")
        return sizes[id(value)]

    index(root)
    size(root)


def _texts_in(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _texts_in(child)


def _paths_in(text: str) -> list[list[str]]:
    """Any word between the braces may be a key, whatever the resolver and its quoting."""
    inside, depth = [], 0
    for piece in re.split(r"(\$\{|\})", text):
        depth = max(depth + (piece == "${") - (piece == "}"), 0)
        inside += re.findall(r"""[^\s${}:,'"\\]+""", piece) if depth else []
    return [path for word in inside if (path := re.findall(r"[^.\[\]]+", word))]
