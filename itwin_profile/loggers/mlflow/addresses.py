"""Where MLflow's UI shows a run."""

import json
from urllib.parse import quote, urlencode

from itwin_profile.common.redaction import redact, without_credentials
from itwin_profile.loggers.mlflow.client import Run

REPORT_NAME = "gpu-report.html"
REPORT = f"artifacts/{REPORT_NAME}"
_TRAINING_VIEW = {"workflowType": "machine_learning"}  # MLflow 3 would open its view for GenAI.
_FIRST_CHARTS = ("gpu_power_W", "gpu_utilization_percent")
_MAX_CHARTED_RUNS = 16


def home_of(server: str) -> str:
    return without_credentials(redact(server)).rstrip("/") + "/"


def page_of(run: Run, tab: str = "") -> str:
    """A link that works inside the UI, or after `home_of`."""
    page = f"#/experiments/{quote(run.experiment_id)}/runs/{quote(run.run_id)}/{tab}".rstrip("/")
    return page if tab == REPORT else f"{page}?{urlencode(_TRAINING_VIEW)}"


def table_of(run: Run) -> str:
    return f"#/experiments/{quote(run.experiment_id)}/runs?{urlencode(_TRAINING_VIEW)}"


def charts_of(job: Run, children: list[Run]) -> str:
    """A lone worker's own charts. Several get one chart, since the job's run has mostly totals, of one point each."""
    logged = sorted({key for run in children for key in run.latest}, key=len)  # With any prefix, the shortest.
    keys = [key for name in _FIRST_CHARTS for key in [each for each in logged if each.endswith(name)][:1]]
    if len(children) < 2 or not keys:
        return page_of(children[0] if len(children) == 1 else job, "model-metrics")
    query = {
        "runs": [run.run_id for run in children[:_MAX_CHARTED_RUNS]],
        "metric": keys[0],
        "experiments": [job.experiment_id],
        "plot_metric_keys": keys,
    }
    as_json = {name: json.dumps(value, separators=(",", ":")) for name, value in query.items()}
    return f"#/metric?{urlencode({**as_json, **_TRAINING_VIEW})}"


def has_own_ui(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http://", "https://"))
