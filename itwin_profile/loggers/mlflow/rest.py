"""A thin client for MLflow's REST API. MLflow's own variables and credentials file mean what they do in MLflow."""

import base64
import configparser
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from itwin_profile.common.redaction import root_cause
from itwin_profile.common.retry import OutageError
from itwin_profile.loggers.mlflow.client import (
    PASSING_STATUSES,
    Client,
    Experiment,
    MissingError,
    Point,
    Run,
    is_switched_on,
    tracker_error,
)
from itwin_profile.loggers.mlflow.target import USER_TAG

_PROXIED = "mlflow-artifacts:/"
_DEFAULT_TIMEOUT_S = 15.0
_PAGE_POINTS = 25_000  # as MLflow's own client asks for
_PAGE_RUNS = 500  # which take about 25 MB
_BACKOFF_S = 0.2  # which doubles with each attempt


class RestClient:
    """Serves an http(s) tracker, and the artifacts that it serves itself. `client.Client` has the contract."""

    def __init__(self, tracking_uri: str, attempts: int = 1) -> None:
        self.tracking_uri = tracking_uri
        retry = Retry(
            attempts - 1,
            backoff_factor=_BACKOFF_S,
            status_forcelist=PASSING_STATUSES,
            allowed_methods=None,  # POST too: a point that comes twice is one point, and a second run gives way.
            respect_retry_after_header=False,  # Our callers have time limits of their own.
            raise_on_status=False,
        )
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry))

    def find_experiment(self, name: str) -> Experiment | None:
        try:
            found = self._get("experiments/get-by-name", experiment_name=name)["experiment"]
        except MissingError:
            return None
        return Experiment(str(found["experiment_id"]), found.get("lifecycle_stage") == "deleted")

    def create_experiment(self, name: str) -> str:
        return str(self._post("experiments/create", name=name)["experiment_id"])

    def experiment_names(self) -> dict[str, str]:
        found = self._search("experiments", view_type="ACTIVE_ONLY")
        return {str(experiment["experiment_id"]): experiment.get("name", "") for experiment in found}

    def get_run(self, run_id: str) -> Run:
        return Run.from_json(self._get("runs/get", run_id=run_id)["run"])

    def search_runs(self, experiment_ids: list[str], query: str) -> Iterator[Run]:
        return map(Run.from_json, self._search("runs", experiment_ids=experiment_ids, filter=query))

    def create_run(self, experiment_id: str, name: str | None, start_ms: int, tags: dict[str, str]) -> Run:
        run = {"run_name": name, "start_time": start_ms, "user_id": tags.get(USER_TAG), "tags": _pairs(tags)}
        return Run.from_json(self._post("runs/create", experiment_id=experiment_id, **run)["run"])

    def timestamps_ms(self, run_id: str, key: str) -> set[int]:
        found, token = set[int](), None
        while True:
            page = self._get(
                "metrics/get-history", run_id=run_id, metric_key=key, max_results=_PAGE_POINTS, page_token=token
            )
            found.update(int(point.get("timestamp", 0)) for point in page.get("metrics", []))
            if not (token := page.get("next_page_token")):
                return found

    def set_status(self, run_id: str, status: str, end_ms: int | None = None) -> None:
        self._post("runs/update", run_id=run_id, status=status, end_time=end_ms)

    def delete_run(self, run_id: str) -> None:
        self._post("runs/delete", run_id=run_id)

    def log_batch(self, run_id: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        metrics = [
            # Where JSON has no such number, Python's word for it is also MLflow's.
            {"key": key, "value": value if math.isfinite(value) else json.dumps(value), "timestamp": ms, "step": step}
            for key, value, ms, step in points
        ]
        self._post("runs/log-batch", run_id=run_id, metrics=metrics, params=_pairs(params), tags=_pairs(tags))

    def list_artifacts(self, run: Run, folder: str) -> dict[str, int]:
        if (path := _proxied_path(run, folder)) is None:
            return self._sdk.list_artifacts(run, folder)
        files = _json(self._request("GET", "mlflow-artifacts/artifacts", params={"path": path})).get("files", [])
        names = {PurePosixPath(file["path"]).name: int(file.get("file_size", 0)) for file in files}
        return {name: size for name, size in names.items() if name not in ("", "..")}

    def upload_artifact(self, run: Run, path: Path, folder: str) -> None:
        if (target := _proxied_path(run, f"{folder}/{path.name}")) is None or self._is_presigned_only:
            return self._sdk.upload_artifact(run, path, folder)
        with path.open("rb") as file:
            self._request("PUT", f"mlflow-artifacts/artifacts/{quote(target)}", body=file)
        return None

    def download_artifact(self, run: Run, name: str, into: Path) -> None:
        if (source := _proxied_path(run, name)) is None or self._is_presigned_only:
            return self._sdk.download_artifact(run, name, into)
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        (into / name).write_bytes(self._request("GET", f"mlflow-artifacts/artifacts/{quote(source)}").content)
        return None

    @cached_property
    def _is_presigned_only(self) -> bool:
        """Whether the server wants files to go straight to its store. An older one does not know the question."""
        with suppress(OSError, ValueError, AttributeError):
            url = f"{self.tracking_uri.rstrip('/')}/api/3.0/mlflow/server-info"
            return self._session.get(url, **_options()).json().get("artifacts_presigned_only") is True
        return False

    @cached_property
    def _sdk(self) -> Client:
        """Only MLflow itself knows every artifact store."""
        from itwin_profile.loggers.mlflow.sdk import SDKClient

        return SDKClient(self.tracking_uri)

    def _get(self, call: str, **query: Any) -> Any:
        return _json(self._request("GET", f"mlflow/{call}", params=query))

    def _post(self, call: str, **body: Any) -> Any:
        given = {name: value for name, value in body.items() if value is not None}
        return _json(self._request("POST", f"mlflow/{call}", json=given))

    def _search(self, what: str, **body: Any) -> Iterator[Any]:
        token = None
        while True:
            page = self._post(f"{what}/search", max_results=_PAGE_RUNS, page_token=token, **body)
            yield from page.get(what, [])
            if not (token := page.get("next_page_token")):
                return

    def _request(self, method: str, path: str, body: BinaryIO | None = None, **content: Any) -> requests.Response:
        url = f"{self.tracking_uri.rstrip('/')}/api/2.0/{path}"
        try:
            response = self._session.request(method, url, data=body, **content, **_options())
        except OSError as error:  # as all of requests' are
            raise OutageError(f"{self.tracking_uri} does not answer ({root_cause(error)})") from error
        if response.ok:
            return response
        code, reason = None, response.reason
        with suppress(ValueError, TypeError, KeyError):  # A proxy sends HTML.
            code, reason = response.json()["error_code"], response.json().get("message", reason)
        raise tracker_error(response.status_code, code, f"HTTP {response.status_code}: {reason}")


def _options() -> dict[str, Any]:
    """Read for each request, since a script may set its credentials at any time."""
    env, stored = os.environ, _stored_credentials()
    user, password = (
        env.get(name) or stored.get(name) for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
    )
    headers = {"X-MLFLOW-WORKSPACE": env.get("MLFLOW_WORKSPACE", "").strip()}
    if user and password:
        headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    elif token := env.get("MLFLOW_TRACKING_TOKEN"):
        headers["Authorization"] = f"Bearer {token}"
    is_insecure, authority = is_switched_on("MLFLOW_TRACKING_INSECURE_TLS"), env.get("MLFLOW_TRACKING_SERVER_CERT_PATH")
    if is_insecure and authority:
        raise OutageError("set MLFLOW_TRACKING_INSECURE_TLS or MLFLOW_TRACKING_SERVER_CERT_PATH, not both")
    return {
        "headers": {name: value for name, value in headers.items() if value},
        "verify": authority or not is_insecure,
        "cert": env.get("MLFLOW_TRACKING_CLIENT_CERT_PATH"),
        "timeout": float(env.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or _DEFAULT_TIMEOUT_S),
    }


def _stored_credentials() -> Mapping[str, str]:
    if not os.path.exists(path := os.path.expanduser("~/.mlflow/credentials")):
        return {}
    (stored := configparser.ConfigParser()).read(path)
    return stored["mlflow"] if stored.has_section("mlflow") else {}


def _json(response: requests.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        raise OutageError(f"{response.url.partition('/api/')[0]} answers with a page, perhaps for a login") from None


def _pairs(values: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in values.items()]


def _proxied_path(run: Run, name: str) -> str | None:
    """Where the tracker keeps an artifact. None if another store has it."""
    if not run.artifact_uri.startswith(_PROXIED) or urlsplit(run.artifact_uri).netloc:
        return None
    return "/".join(filter(None, f"{urlsplit(run.artifact_uri).path}/{name}".split("/")))
