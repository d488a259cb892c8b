"""Real MLflow stores and servers, and a proxy that makes a server misbehave."""

import http.client
import os
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.programs import free_port, kill_tree
from tests.support.waiting import wait_until


class Tracker:
    """Reads back what a test's experiment holds."""

    def __init__(self, uri, experiment=None):
        from mlflow import MlflowClient

        self.uri, self.experiment = uri, experiment
        self.client = MlflowClient(uri)

    def runs(self):
        experiments = [each for each in self.client.search_experiments() if self.experiment in (None, each.name)]
        return self.client.search_runs([each.experiment_id for each in experiments]) if experiments else []

    def job(self):
        (run,) = [run for run in self.runs() if "mlflow.parentRunId" not in run.data.tags]
        return run

    def workers(self):
        children = [run for run in self.runs() if "mlflow.parentRunId" in run.data.tags]
        return sorted(children, key=lambda run: run.info.run_name)

    def history(self, run, key):
        return sorted(self.client.get_metric_history(run.info.run_id, key), key=lambda metric: metric.step)

    def values(self, run, key):
        return [metric.value for metric in self.history(run, key)]


class MLflowServer:
    """`mlflow server` on loopback. It can be stopped, and started again on the same port and store."""

    def __init__(self, store, inside=()):
        """`inside` are the words that start it in another network."""
        self._store, self.port, self._inside = store, free_port(), inside
        self.uri = f"http://127.0.0.1:{self.port}"
        self._process = None

    def start(self):
        command = [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--workers",
            "1",
        ]
        command += [
            "--backend-store-uri",
            f"sqlite:///{self._store}",
            "--artifacts-destination",
            f"{self._store}-artifacts",
        ]
        env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        env["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{env['PATH']}"
        with open(f"{self._store}.log", "a") as log:
            self._process = subprocess.Popen(
                [*self._inside, *command], env=env, stdout=log, stderr=log, cwd=self._store.parent
            )
        wait_until(self._answers, "the MLflow server")
        return self

    @property
    def pid(self):
        return self._process.pid

    def stop(self):
        if self._process is not None:
            kill_tree(self._process)
            self._process = None

    def _answers(self):
        assert self._process.poll() is None, f"the server exited; see {self._store}.log"
        if self._inside:
            ask = f"import urllib.request; urllib.request.urlopen('{self.uri}/health')"
            return subprocess.run([*self._inside, sys.executable, "-c", ask], capture_output=True).returncode == 0
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True


class FaultyProxy:
    """Stands before a server. Set `fault` to one of `FAULTS`, None, or a function of the path, headers and body.

    With "lost answers" the server acts on a batch, but the client hears 503; with "lost" it does on any request.
    With `tls`, an `ssl.SSLContext`, it serves https.
    """

    FAULTS = ("400", "401", "429", "500", "503", "reset", "delay", "hang", "lost", "lost answers")

    def __init__(self, port, tls=None):
        self.fault = None
        self.requests = []  # (fault, path, headers)
        self.request_times = []
        self._closing = threading.Event()
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def relay(self):
                with suppress(OSError):
                    proxy._relay(self, port)

            do_GET = do_POST = do_PUT = relay

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.uri = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def _relay(self, handler, port):
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))

        def current_fault():
            return self.fault(handler.path, handler.headers, body) if callable(self.fault) else self.fault

        fault = current_fault()
        self.requests.append((fault, handler.path, dict(handler.headers)))
        self.request_times.append(time.monotonic())
        while fault == "hang" and current_fault() == "hang" and not self._closing.wait(0.1):
            pass
        if fault == "reset":
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return
        self._closing.wait(2 * (fault == "delay"))
        status, answer = 503, b""
        if fault and fault.isdecimal():
            status = int(fault)
        elif fault != "hang":
            upstream = http.client.HTTPConnection("127.0.0.1", port)
            upstream.request(handler.command, handler.path, body, dict(handler.headers))
            response = upstream.getresponse()
            if not (fault == "lost" or (fault == "lost answers" and handler.path.endswith("log-batch"))):
                status, answer = response.status, response.read()
            upstream.close()
        handler.send_response(status)
        handler.send_header("Content-Length", str(len(answer)))
        handler.end_headers()
        handler.wfile.write(answer)
