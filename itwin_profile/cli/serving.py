"""Serves a web application to whoever has its printed address, and to no other user of the machine."""

import logging
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from itwin_profile.errors import ProfileError, import_extra

Application = Callable[[dict[str, Any], Callable[..., Any]], Any]  # as WSGI has it
_REFUSAL = "Open the address that itwin-profile has printed, with its token."


class PrivateServer:
    """It listens from now on. As with Jupyter, the token in `address` sets a cookie, which serves the other pages."""

    def __init__(self, host: str, port: int) -> None:
        try:
            self._listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (while")[0]
            raise ProfileError(f"cannot listen on {host}:{port} ({reason}); give another --port") from None
        self._host, self._token = host, secrets.token_urlsafe()
        self.port = self._listener.getsockname()[1]
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/?token={self._token}"

    def serve(self, application: Application, on_ready: Callable[[], None]) -> None:
        """Returns after SIGINT, SIGTERM or SIGHUP."""
        make_server = import_extra("werkzeug.serving", "dashboard").make_server
        logging.getLogger("werkzeug").setLevel(logging.ERROR)  # Its log of requests would show the token.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        with self._listener, suppress(KeyboardInterrupt):
            server = make_server(self._host, 0, self._guarded(application), threaded=True, fd=self._listener.fileno())
            on_ready()
            server.serve_forever()

    def _guarded(self, application: Application) -> Application:
        from werkzeug import Request, Response
        from werkzeug.http import dump_cookie

        cookie_name = f"itwin-profile-{self.port}"  # A browser does not keep the cookies of two ports apart.
        cookie = ("Set-Cookie", dump_cookie(cookie_name, self._token, httponly=True, samesite="Lax"))

        def guard(environ: dict[str, Any], start_response: Callable[..., Any]) -> Any:
            request = Request(environ, populate_request=False, shallow=True)
            if self._is_token(request.cookies.get(cookie_name)):
                return application(environ, start_response)
            if self._is_token(request.args.get("token")):
                return application(
                    environ, lambda status, headers, *rest: start_response(status, [*headers, cookie], *rest)
                )
            return Response(_REFUSAL, 403)(environ, start_response)

        return guard

    def _is_token(self, text: str | None) -> bool:
        return secrets.compare_digest((text or "").encode(errors="replace"), self._token.encode())
