"""Keeps passwords and tokens out of recordings, messages, tags and command lines."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
_SECRET_WORD = r"(?:password|passwd|secret|token|api_?key|access_?key|credentials?)"
_URI_USER = re.compile(r"(?<=://)[^/\s]*@")
_URI_SECRET = re.compile(rf"([?&;]\w*(?:{_SECRET_WORD}|pwd|sig)=)[^&;\s'\"]*", re.IGNORECASE)
_SECRET_NAME = re.compile(rf"(?:^|[_.\-/]){_SECRET_WORD}(?:_key)?$", re.IGNORECASE)
_VOCABULARY_TOKEN = re.compile(r"(?:bos|eos|pad|unk|sep|cls|mask)_token$")
_SHORTEST_SECRET = 6  # Replacing anything shorter would mangle ordinary words.


def redact(text: str) -> str:
    """Remove credentials from URIs in `text`, and hide the values of secret environment variables."""
    text = _URI_SECRET.sub(rf"\g<1>{HIDDEN}", _URI_USER.sub("", text))
    for name, value in list(os.environ.items()):
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, HIDDEN)
    return text


def redact_params(params: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Flatten nested parameters to dotted names and text values, hiding the secret ones."""
    flat = {}
    for key, value in params.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value:
            flat.update(redact_params(value, f"{name}."))
        elif value and _SECRET_NAME.search(name) and not _VOCABULARY_TOKEN.search(name):
            flat[name] = HIDDEN
        else:
            flat[name] = redact(str(value))
    return flat


def describe(error: BaseException, limit: int = 300) -> str:
    """An exception as one line that is safe to print and record."""
    text = " ".join(redact(str(error)).split())
    text = text if len(text) <= limit else f"{text[:limit]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
