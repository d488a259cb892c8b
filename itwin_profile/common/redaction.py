"""Keeps passwords and tokens out of recordings, messages, tags and command lines."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from itwin_profile.errors import ProfileError

HIDDEN = "***"
_SECRET_WORD = r"(?:password|passwd|secret|token|api[_-]?key|access[_-]?key|credentials?)"
_URL = re.compile(r"([A-Za-z][\w+.-]{0,40}://[^\s\"<>]+)")
_QUERY_SECRET = re.compile(rf"([?&;][\w-]{{0,40}}(?:{_SECRET_WORD}|pwd|sig|signature)=)[^&;\s'\"]*", re.IGNORECASE)
_START_OF_WORD = r"(?:^|[_.\-/]|(?<=[a-z])(?=[A-Z]))"
_SECRET_NAME = re.compile(
    rf"{_START_OF_WORD}(?i:{_SECRET_WORD}(?:_?key)?|pass(?:phrase)?|auth(?:orization)?|(?<=.)pwd"
    r"|(?:private|ssh|signing|encryption|license|account|wandb|comet|neptune|openai|hf)[_.-]?key)$"
)
# Many a `key` only names a column, so any other is a secret only if its value looks like one.
_KEY_NAME = re.compile(rf"{_START_OF_WORD}(?i:key)$")
_KEY_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{20,}$|-----BEGIN ")
# A password may hold what otherwise ends a URL. A number after the colon is a port, if a path or http's end follows it.
_ODD_PASSWORD = re.compile(
    r"((?:https?://[^\s:/@\[]*:(?!\d+\b)|(?<![A-Za-z])(?!https?:)[A-Za-z][\w+.-]{0,40}://[^\s:/@\[]*:(?!\d+/)))"
    r"((?:(?!://).){1,200})@"
)
_VOCABULARY_TOKEN = re.compile(r"(?:bos|eos|pad|unk|sep|cls|mask)_token$")
_NO_SECRET = ("", "None", "True", "False", "0", "[]", "{}")
_MIN_SECRET_LENGTH = 6  # Replacing anything shorter would mangle ordinary words.
_UNIQUE_SECRET_LENGTH = 16  # A shorter password, such as "mlflow", may also be a host's or a folder's name.


def redact(text: str) -> str:
    """Hide the secrets of the URLs in `text`, and the values of secret environment variables."""
    text = _ODD_PASSWORD.sub(lambda url: f"{url[1]}{HIDDEN}@" if re.search(r'[\s"<>]', url[2]) else url[0], text)
    parts = _URL.split(_QUERY_SECRET.sub(rf"\1{HIDDEN}", text))
    parts[1::2] = map(_redact_url, parts[1::2])
    for name, value in list(os.environ.items()):
        if len(value) >= _MIN_SECRET_LENGTH and value in text and _SECRET_NAME.search(name):
            stride = 1 if len(value) >= _UNIQUE_SECRET_LENGTH else 2  # 2 passes over the URLs.
            is_word = stride == 2 and value.isalpha() and value != text
            before = rf"(?i:{_SECRET_WORD}|bearer)\W{{1,4}}" if is_word else ""
            parts[::stride] = [
                re.sub(f"({before}){re.escape(value)}", rf"\1{HIDDEN}", each) for each in parts[::stride]
            ]
    return "".join(parts)


def without_credentials(url: str) -> str:
    """The URL with no user name or password."""
    return url.replace(f"{_userinfo(url)}@", "", 1) if _userinfo(url) else url


def _redact_url(url: str) -> str:
    if userinfo := _userinfo(url):
        user, has_password, _ = userinfo.partition(":")
        if has_password:
            url = url.replace(userinfo, f"{user}:{HIDDEN}", 1)
        elif url.startswith("http"):  # A lone name there is a token.
            url = url.replace(userinfo, HIDDEN, 1)
    return url


def _userinfo(url: str) -> str:
    rest = url.partition("://")[2]
    with suppress(ValueError):
        parts = urlsplit(url)
        if (parts.port, parts.password) == (None, None) or parts.scheme.startswith("http"):
            return parts.netloc.rpartition("@")[0]
        rest = rest.partition("?")[0]
    # A database's password may hold a bare "/" or "#", which a URL parser takes for the end of the host.
    return rest.rpartition("@")[0]


def redact_params(params: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Flatten nested parameters to dotted names and text values, hiding the secret ones."""
    flat = {}
    for key, value in params.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value:
            flat.update(redact_params(value, f"{name}."))
        elif isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
            flat[name] = str(
                [redact_params(each) if isinstance(each, Mapping) else redact(str(each)) for each in value]
            )
        elif _is_secret(name, str(value)):
            flat[name] = HIDDEN
        else:
            flat[name] = redact(str(value))
    return flat


def _is_secret(name: str, value: str) -> bool:
    if value in _NO_SECRET or _VOCABULARY_TOKEN.search(name):
        return False
    return bool(_SECRET_NAME.search(name) or (_KEY_NAME.search(name) and _KEY_VALUE.match(value)))


def describe(error: BaseException, limit: int = 300) -> str:
    """An exception as one line that is safe to print and record."""
    text = " ".join(redact(str(error)).split())
    text = text if len(text) <= limit else f"{text[:limit]}..."
    if isinstance(error, ProfileError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def root_cause(error: BaseException) -> BaseException:
    """The error that the others wrap, which says what went wrong in the fewest words."""
    while error.__context__ is not None:
        error = error.__context__
    return error
