"""A server at Prometheus's address whose answer never ends, or is nested without end."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from itwin_profile.backends.dcgm.prometheus import Prometheus, PrometheusError
from itwin_profile.settings import Settings


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            while "endless" in self.path:
                self.wfile.write(b" " * 10**6)
            while "trickle" in self.path:
                self.wfile.write(b" ")
                time.sleep(0.1)
            self.wfile.write(b"[" * 100_000)


@pytest.mark.parametrize(
    ("answer", "timeout_s", "message"),
    [("endless", 60, "over 32 MB"), ("trickle", 1, "did not answer in 1 s"), ("nested", 60, "not JSON")],
)
def test_it_is_refused_with_its_cause(answer, timeout_s, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{answer}"
        prometheus = Prometheus(Settings.resolve({"prometheus_url": url, "prometheus_timeout": timeout_s}))
        with pytest.raises(PrometheusError, match=message):
            prometheus.stored_samples(['pod="a"'], 0, 1)
        server.shutdown()
