"""A real Prometheus, a gateway that can stand before it, and simulated GPUs in dcgm-exporter's format."""

import json
import math
import ssl
import subprocess
import threading
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode

from tests.support.programs import free_port, kill_tree, require_program
from tests.support.waiting import wait_until

ENERGY, POWER = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "DCGM_FI_DEV_POWER_USAGE"
ENGINE, UTILIZATION = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_GPU_UTIL"
_EPOCH = time.time() - 30 * 86400  # when the drivers were loaded, so that the counters are past 32 bits


@dataclass
class GPU:
    """Draws `watts`, give or take `swing_W`. An entry of `overrides` replaces a metric; None removes it."""

    uuid: str
    pod: str
    watts: float = 280.0
    swing_W: float = 0.0
    cycle_s: float = 20.0
    labels: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)
    frozen_at: float | None = None

    def joules_at(self, unix_time):
        angle = math.tau * (unix_time - _EPOCH) / self.cycle_s
        return self.watts * (unix_time - _EPOCH) + self.swing_W * self.cycle_s / math.tau * (1 - math.cos(angle))

    def series(self, collected_at):
        """Each series' name with its labels, and its value."""
        at = self.frozen_at or collected_at
        power_W = self.watts + self.swing_W * math.sin(math.tau * (at - _EPOCH) / self.cycle_s)
        values = {
            ENERGY: round(1e3 * self.joules_at(at)),
            POWER: round(power_W, 3),
            ENGINE: round(power_W / 500, 6),
            UTILIZATION: 99,
            "DCGM_FI_DEV_FB_USED": 100 * self.watts,
            "DCGM_FI_DEV_GPU_TEMP": 61,
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 0.25,
            "DCGM_FI_PROF_DRAM_ACTIVE": 0.125,
            **self.overrides,
        }
        labels = {"gpu": "0", "UUID": self.uuid, "modelName": "Simulated GPU", "Hostname": "node-1"}
        labels.update({"namespace": "ml", "pod": self.pod, **self.labels})
        text = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items() if value)
        return {f"{name}{{{text}}}": value for name, value in values.items() if value is not None}


class _Server:
    def __init__(self, answer, tls=None):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                with suppress(OSError):
                    status, headers, body = answer(self)
                    self.send_response(status)
                    for name, value in {**headers, "Content-Length": len(body)}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

            do_GET = do_POST = respond

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Exporter(_Server):
    """Collects every `period_s`, and serves the same values until the next time, as dcgm-exporter does."""

    def __init__(self, gpus=(), period_s=0.5):
        self.gpus, self._period_s = list(gpus), period_s
        super().__init__(self._answer)

    def _answer(self, request):
        collected_at = time.time() // self._period_s * self._period_s
        lines = [f"{name} {value}\n" for gpu in list(self.gpus) for name, value in gpu.series(collected_at).items()]
        return 200, {"Content-Type": "text/plain; version=0.0.4"}, "".join(sorted(lines)).encode()


def scrapes(gpu, start, end, scrape_s=15, period_s=30):
    """What Prometheus stored from `start` to `end`, for `PrometheusServer.backfill`."""
    return [
        (name, start + offset, value)
        for offset in range(0, round(end - start) + 1, scrape_s)
        for name, value in gpu.series(start + offset // period_s * period_s).items()
    ]


class PrometheusServer:
    """On loopback. It can be stopped, and started again on the same port and data."""

    def __init__(self, folder, *flags):
        self._folder, self._flags, self.port = folder, flags, free_port()
        self._program = require_program("prometheus")
        self.url = f"http://127.0.0.1:{self.port}"
        self._jobs = []
        self._process = None

    def scrape(self, ports, every="100ms", **labels):
        """Labels given here push the exporter's own aside, to `exported_pod` and so on."""
        targets = {"targets": [f"127.0.0.1:{port}" for port in ports], "labels": labels}
        self._jobs.append({"job_name": f"job-{len(self._jobs)}", "scrape_interval": every, "static_configs": [targets]})
        return self

    def backfill(self, samples):
        history = self._folder / "history.txt"
        history.write_text("".join(f"{name} {value} {at}\n" for name, at, value in sorted(samples)) + "# EOF\n")
        command = [require_program("promtool"), "tsdb", "create-blocks-from", "openmetrics", history]
        subprocess.run([*command, self._folder / "data"], check=True, capture_output=True)
        return self

    def start(self):
        (self._folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": self._jobs}))
        command = [self._program, "--config.file=prometheus.yml", "--storage.tsdb.path=data", *self._flags]
        with (self._folder / "prometheus.log").open("a") as log:
            self._process = subprocess.Popen(
                [*command, f"--web.listen-address=127.0.0.1:{self.port}"], cwd=self._folder, stdout=log, stderr=log
            )
        wait_until(self._is_ready, "Prometheus")
        return self

    def stop(self):
        if self._process is not None:
            kill_tree(self._process)
            self._process = None

    def query(self, expression):
        with urllib.request.urlopen(
            f"{self.url}/api/v1/query?{urlencode({'query': expression})}", timeout=60
        ) as answer:
            return json.load(answer)["data"]["result"]

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "prometheus.log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/-/ready", timeout=5):
            return True


class Gateway(_Server):
    """Before Prometheus. `fault` is "hang", a (status, headers, body) to answer with, or None.

    With `name_regex_status` it refuses any query that has a regex on `__name__`, as Google's service does.
    """

    def __init__(self, upstream, authorization=None, certificate=None, name_regex_status=None):
        self._upstream, self.authorization = upstream, authorization
        self.fault = None
        self.requests = 0
        self.queries = []
        self._name_regex_status = name_regex_status
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if certificate else None
        if tls:
            tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
        super().__init__(self._answer, tls)

    def close(self):
        self.fault = None
        super().close()

    def _answer(self, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.requests += 1
        while (fault := self.fault) == "hang":
            time.sleep(0.05)
        if fault:
            return fault
        if request.headers.get("Authorization") != self.authorization:
            return 401, {}, b"Unauthorized"
        self.queries += (queries := parse_qs(body.decode()).get("query", []))
        if self._name_regex_status and any("__name__=~" in query for query in queries):
            return self._name_regex_status, {}, b'{"status":"error","error":"=~ is unsupported for __name__"}'
        with urllib.request.urlopen(self._upstream + request.path, body, timeout=60) as answer:
            return 200, {}, answer.read()


def make_certificate(folder):
    """A self-signed certificate for 127.0.0.1, with its key beside it."""
    path = folder / "gateway.pem"
    command = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=gateway -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([require_program("openssl"), *command.split(), *files], check=True, capture_output=True)
    return path
