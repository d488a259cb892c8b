"""What is left when a rank has delivered its samples: its upload, the job's totals, and the report."""

import math
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from itwin_profile.analysis.curves import job_curves, launches
from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.summary import load_calls, summarize_calls
from itwin_profile.analysis.traces import Call
from itwin_profile.delivery import artifacts
from itwin_profile.delivery.points import step_of
from itwin_profile.delivery.run_tree import RunNotThereYetError, RunTree
from itwin_profile.delivery.sync import recorded_target, sync_rank
from itwin_profile.loggers.entries import Artifact, Entry, Metrics, Tags
from itwin_profile.loggers.mlflow_client import RunWriter, connect
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.notices import Notify
from itwin_profile.recording.reader import Stream, read_streams
from itwin_profile.redaction import describe
from itwin_profile.units import format_ranks

REPORT_NAME = "gpu-report.html"
_CURVES_TAG = "itwin_profile.curves_until_ms"
_JOB_RUN_WAIT_S = 20.0
# Each rank's total reads every rank's upload. In a larger job only rank 0 and the last ranks write one.
_MOST_RANKS_THAT_ALL_TOTAL = 16


def finish_rank(job_folder: Path, rank: int, tracking_uri: str, notify: Notify) -> bool:
    """Returns whether it worked. An outage is not waited out: `sync` can do all of this later."""
    try:
        streams = read_streams(job_folder, rank)
        tree = _sync_once_job_run_exists(streams, tracking_uri)
        if any(stream.start.kind == "measurement" for stream in streams):
            client, job_run_id = connect(tracking_uri), tree.job.info.run_id
            artifacts.upload(client, job_run_id, streams)
            world_size = streams[-1].start.rank.world_size
            is_small = world_size <= _MOST_RANKS_THAT_ALL_TOTAL
            if is_small or rank == 0 or artifacts.uploaded_ranks(client, job_run_id) >= world_size:
                write_job_totals(client, job_run_id, notify)
    except Exception:
        return False
    return True


def _sync_once_job_run_exists(streams: list[Stream], tracking_uri: str) -> RunTree:
    recorded = recorded_target(streams)
    is_first = recorded is None or recorded.first_rank == streams[0].global_rank
    deadline = time.monotonic() + _JOB_RUN_WAIT_S
    while True:
        try:
            return sync_rank(streams, MLflowTarget(tracking_uri), takes_over=is_first)
        except RunNotThereYetError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1.0)


def write_job_totals(client: Any, job_run_id: str, notify: Notify) -> Summary:
    """From all that has been uploaded so far. Each rank uploads before it looks, so the last sees everything."""
    with tempfile.TemporaryDirectory(prefix="itwin-profile-") as folder:
        recording = artifacts.download(client, job_run_id, Path(folder))
        calls = load_calls(recording)
        summary = summarize_calls(recording.job_id, calls)
        run = client.get_run(job_run_id)
        writer = RunWriter(client, run)
        entries: list[Entry] = [_totals(summary, calls), _tags(summary)]
        # A point cannot be taken back, so the curves wait until every rank is in them.
        if not summary.missing_ranks and not summary.running:
            entries += _curves(calls, int(run.data.tags.get(_CURVES_TAG, 0)))
        writer.write(entries)
        if not summary.missing_ranks and find_spec("plotly") and find_spec("jinja2"):
            from itwin_profile.views.report import write_report

            try:
                writer.write([Artifact(str(write_report(summary, calls, Path(folder, REPORT_NAME))))])
            except Exception as error:
                notify(f"the report is not attached ({describe(error)})")
    return summary


def _totals(summary: Summary, calls: list[Call]) -> Metrics:
    footprint = summary.footprint
    values = {
        "job_gpu_energy_J": summary.gpu_energy_J,
        "job_gpu_energy_coverage": summary.gpu_energy_coverage,
        "job_carbon_g": footprint.carbon_g if footprint else None,
        "job_cost": footprint.cost if footprint else None,
    }
    # MLflow shows the value with the highest step, so the step grows with what the total takes in.
    rank_seconds = sum(math.ceil(call.duration_s) for call in calls)
    ended_ms = round(max(call.host.start + call.duration_s for call in calls) * 1e3)
    return Metrics({key: value for key, value in values.items() if value is not None}, rank_seconds, ended_ms)


def _tags(summary: Summary) -> Tags:
    methods = sorted({gpu.energy_method for gpu in summary.gpus if gpu.energy_J is not None}) or ["unavailable"]
    return Tags(
        {
            "gpu_verdict": summary.verdict,
            "gpu_findings": ", ".join(finding.kind for finding in summary.findings) or "none",
            "job_gpu_energy_method": methods[0] if len(methods) == 1 else "mixed",
            "job_missing_ranks": format_ranks(summary.missing_ranks) if summary.missing_ranks else "none",
        }
    )


def _curves(calls: list[Call], logged_until_ms: int) -> list[Entry]:
    points: list[Metrics] = []
    for launch in launches(calls):
        settings, first_step = launch[0].stream.start.settings, points[-1].step + 1 if points else 0
        curves = job_curves(launch, settings.logged_interval_s, settings.warmup_time)
        for number, (end, *pair) in enumerate(
            zip(curves.edges[1:], curves.power_W, curves.utilization_percent, strict=True)
        ):
            named = zip(("job_gpu_power_W", "job_gpu_utilization_percent"), pair, strict=True)
            values = {key: round(float(value), 3) for key, value in named if not math.isnan(value)}
            points.append(Metrics(values, first_step + step_of(number, settings), round(end * 1e3)))
    news = [point for point in points if point.timestamp_ms > logged_until_ms]
    return [*news, Tags({_CURVES_TAG: str(news[-1].timestamp_ms)})] if news else []
