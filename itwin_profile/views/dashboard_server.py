"""Serves the dashboard's page, and a frame for each of its refreshes."""

import logging
import signal
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode, urlsplit

from itwin_profile.errors import ProfileError, import_extra
from itwin_profile.recording.layout import find_streams
from itwin_profile.views import pages
from itwin_profile.views.dashboard import JobCatalog

flask = import_extra("flask", "dashboard")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ProfileError(f"cannot listen on {host}:{port} ({reason}); give another --port or --host") from None


def make_app(catalog: JobCatalog, host: str) -> Any:
    app, request = flask.Flask(__name__, static_folder=None), flask.request

    def refuse_other_names() -> Any:
        """Else any web page could read the jobs, through a name of its own that leads to loopback."""
        if host in _LOOPBACK and urlsplit(f"//{request.host}").hostname not in _LOOPBACK:
            return "Open the dashboard as localhost, or start it with --host.", 403
        return None

    def page() -> Any:
        if not request.args and not catalog.ask_source and find_streams(catalog.path):
            return flask.redirect(f"?{urlencode({'job': catalog.path.name}, errors='replace')}")
        return pages.templates().get_template("dashboard.html").render(title="itwin-profile")

    app.before_request(refuse_other_names)
    app.add_url_rule("/", "page", page)
    app.add_url_rule("/plotly.js", "plotly", lambda: flask.Response(pages.plotly_js(), mimetype="text/javascript"))
    app.add_url_rule(
        "/frame", "frame", lambda: catalog.frame(request.args.get("job"), request.args.get("whole") != "true")
    )
    return app


def serve(catalog: JobCatalog, host: str, listener: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    make_server = import_extra("werkzeug.serving", "dashboard").make_server
    server = make_server(host, 0, make_app(catalog, host), threaded=True, fd=listener.fileno())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.serve_forever()
