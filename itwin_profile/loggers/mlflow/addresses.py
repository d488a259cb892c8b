"""Where MLflow's UI shows a run."""

from urllib.parse import quote

from itwin_profile.common.redaction import redact, without_credentials
from itwin_profile.loggers.mlflow.client import Run

REPORT_NAME = "gpu-report.html"
CHARTS, REPORT = "model-metrics", f"artifacts/{REPORT_NAME}"


def page_of(run: Run, tab: str, server: str = "") -> str:
    """With no `server`, a link that works inside the UI."""
    base = without_credentials(redact(server)).rstrip("/") + "/" if server else ""
    return f"{base}#/experiments/{quote(run.experiment_id)}/runs/{quote(run.run_id)}/{tab}"


def has_own_ui(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http://", "https://"))
