"""Where MLflow's UI shows a run."""

from urllib.parse import quote

from itwin_profile.common.redaction import redact, without_credentials
from itwin_profile.loggers.mlflow.client import Run

REPORT_NAME = "gpu-report.html"
CHARTS = "model-metrics"
REPORT = f"artifacts/{REPORT_NAME}"


def home_of(server: str) -> str:
    return without_credentials(redact(server)).rstrip("/") + "/"


def page_of(run: Run, tab: str = "") -> str:
    """A link that works inside the UI, or after `home_of`."""
    return f"#/experiments/{quote(run.experiment_id)}/runs/{quote(run.run_id)}/{tab}".rstrip("/")


def has_own_ui(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http://", "https://"))
