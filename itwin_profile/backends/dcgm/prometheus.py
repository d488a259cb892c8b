"""Reads stored samples from Prometheus's HTTP API."""

import json
import os
import re
import socket
import ssl
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from itwin_profile.common.redaction import HIDDEN, redact, root_cause
from itwin_profile.common.threads import Thread
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.settings import ENV_PREFIX, Settings

if TYPE_CHECKING:
    from requests import PreparedRequest

TOKEN_VARIABLE = f"{ENV_PREFIX}PROMETHEUS_TOKEN"
PASSWORD_VARIABLE = f"{ENV_PREFIX}PROMETHEUS_PASSWORD"
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")
_MAX_QUOTE = 200
_MAX_ANSWER_BYTES = 32 * 10**6  # A million samples. A larger range is asked for in parts.


class PrometheusError(ProfileError):
    """Prometheus gave no usable answer."""


class TooManySamplesError(PrometheusError):
    """The server's limit for one query is lower than what was asked for."""


class QueryRefusedError(PrometheusError):
    """The server understood the request, and does not run such a query."""


class Series(NamedTuple):
    """One time series of a query's result."""

    labels: dict[str, str]
    samples: list[tuple[float, float]]  # Unix time and value


def matches_any(label: str, names: Iterable[str]) -> str:
    """A PromQL matcher for exactly these names. They are escaped for the regex, then for the string around it."""
    pattern = "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", name) for name in names)
    return f"{label}=~{json.dumps(pattern, ensure_ascii=False)}"


class Prometheus:
    """A client of the query API. Its constructor checks the settings and credentials, and contacts nobody."""

    def __init__(self, settings: Settings) -> None:
        if settings.prometheus_url is None:
            raise ConfigError(
                f"prometheus_url is not set, and has no default: give --prometheus-url, or {ENV_PREFIX}PROMETHEUS_URL"
            )
        self.url, self._settings = settings.prometheus_url, settings
        self._read_credentials()
        if ca_file := settings.prometheus_ca_file:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise ConfigError(f"prometheus_ca_file: no certificate in {ca_file} ({error.strerror})") from None

    def stored_samples(self, matchers: Iterable[str], start: float, end: float) -> list[Series]:
        """The samples from `start` to `end`, both included, with the times at which they were scraped.

        `query_range` would not do: it repeats the newest sample at each step, stamped with the step's time.
        """
        start_ms, end_ms = round(start * 1e3), round(end * 1e3)
        query = f"{{{','.join(matchers)}}}[{end_ms - start_ms + 1}ms]"
        answer = self._ask({"query": query, "time": f"{end_ms / 1e3:.3f}"})
        try:
            return [
                Series(dict(series["metric"]), [(float(at), float(value)) for at, value in series["values"]])
                for series in answer["data"]["result"]
            ]
        except (KeyError, TypeError, ValueError):
            raise self._error("answered with JSON that is not a query's result") from None

    def _ask(self, form: Mapping[str, str]) -> dict[str, Any]:
        status, body = self._post(form)
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            answer = None
        if status in (401, 403):
            raise self._error(
                f"refused access (HTTP {status}); check {TOKEN_VARIABLE} or prometheus_token_file, "
                f"or prometheus_username and {PASSWORD_VARIABLE}"
            )
        if 300 <= status < 400:
            raise self._error(f"redirects (HTTP {status}), perhaps to a login page; give the API's own address")
        kind = QueryRefusedError if status in (400, 422, 501) else PrometheusError
        if not isinstance(answer, dict):
            what = "a web page" if body.lstrip().startswith(b"<") else "something else"
            raise self._error(
                f"answered HTTP {status} with {what}, not JSON; check the URL, and any proxy before it", kind
            )
        if answer.get("status") != "success":
            reason = self._quote(answer.get("error") or answer.get("message") or "no reason given")
            raise self._error(
                f"answered HTTP {status}: {reason}", TooManySamplesError if "too many samples" in reason else kind
            )
        return answer

    def _post(self, form: Mapping[str, str]) -> tuple[int, bytes]:
        timeout_s, exchange = self._settings.prometheus_timeout, _Exchange()
        options = {"auth": self._authorize, "verify": self._settings.prometheus_ca_file or True, "timeout": timeout_s}
        try:
            status, body = exchange.post(f"{self.url}/api/v1/query", form, options)
        except ConfigError as error:  # A token's file can vanish while it is rotated.
            raise self._error(f"cannot be asked: {error}") from None
        except OSError as error:  # as all of requests' are
            cause = root_cause(error)
            if isinstance(cause, TimeoutError):
                raise self._error(f"did not answer in {timeout_s:g} s") from None
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise self._error(f"is not trusted ({cause.verify_message}); set prometheus_ca_file") from None
            raise self._error(f"cannot be reached ({self._quote(getattr(cause, 'strerror', 0) or cause)})") from None
        if len(body) > _MAX_ANSWER_BYTES:
            raise self._error(f"answered with over {_MAX_ANSWER_BYTES // 10**6} MB, our limit", TooManySamplesError)
        return status, body

    def _authorize(self, request: "PreparedRequest") -> "PreparedRequest":
        from requests.auth import HTTPBasicAuth

        token, password = self._read_credentials()
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        elif password:
            HTTPBasicAuth(str(self._settings.prometheus_username).encode(), password.encode())(request)
            self._secrets.append(str(request.headers["Authorization"]).removeprefix("Basic "))
        return request

    def _read_credentials(self) -> tuple[str | None, str | None]:
        """The token and the password. They are read for each request, since Kubernetes rotates its tokens."""
        settings = self._settings
        token = _secret("prometheus_token_file", settings.prometheus_token_file, TOKEN_VARIABLE)
        password = _secret("prometheus_password_file", settings.prometheus_password_file, PASSWORD_VARIABLE)
        self._secrets = [secret for secret in (token, password) if secret]
        if token and settings.prometheus_username:
            raise ConfigError("give Prometheus a token or a user name, not both")
        if bool(password) != bool(settings.prometheus_username):
            raise ConfigError(f"prometheus_username and {PASSWORD_VARIABLE} (or prometheus_password_file) go together")
        if token and not re.fullmatch(r"[!-~]+", token):
            raise ConfigError("the Prometheus token must be one word of printable ASCII")
        return token, password

    def _quote(self, text: object) -> str:
        """A server's words on one line. Some proxies echo the request's headers."""
        line = redact(" ".join(str(text).split()))
        for secret in self._secrets:
            line = line.replace(secret, HIDDEN)
        return line[:_MAX_QUOTE]

    def _error(self, what: str, kind: type[PrometheusError] = PrometheusError) -> PrometheusError:
        return kind(f"Prometheus at {self.url} {what}")


class _Exchange:
    """One request, with a deadline for the whole. `requests` limits only each wait, which a slow server renews."""

    def __init__(self) -> None:
        self._answer: Future[tuple[int, bytes]] = Future()
        self._response: Any = None

    def post(self, url: str, form: Mapping[str, str], options: dict[str, Any]) -> tuple[int, bytes]:
        """It stops reading once the body is over the limit."""
        import requests

        # A redirect usually leads to a login page.
        send = partial(requests.post, url, form, allow_redirects=False, stream=True, **options)
        if not Thread(partial(self._receive, send)).join(options["timeout"]):
            with (
                suppress(OSError, AttributeError, ValueError),
                socket.socket(fileno=os.dup(self._response.raw.fileno())) as own,
            ):
                own.shutdown(socket.SHUT_RDWR)  # which ends the thread's read
            raise TimeoutError
        return self._answer.result()

    def _receive(self, send: Callable[[], Any]) -> None:
        try:
            with send() as self._response:
                body = bytearray()
                for chunk in self._response.iter_content(1 << 16):
                    body += chunk
                    if len(body) > _MAX_ANSWER_BYTES:
                        break
                self._answer.set_result((self._response.status_code, bytes(body)))
        except Exception as error:
            self._answer.set_exception(error)


def _secret(setting: str, path: str | None, variable: str) -> str | None:
    if path is None:
        return os.environ.get(variable, "").strip() or None
    try:
        secret = Path(path).read_text(errors="replace").strip()
    except OSError as error:
        # Without the path, which may be the secret itself, given by mistake.
        raise ConfigError(f"{setting} cannot be read ({error.strerror})") from None
    if not secret:
        raise ConfigError(f"{setting} is empty")
    return secret
