"""What a job run shows of the whole job: its totals, its verdict and its curves."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

from itwin_profile.analysis.gpus import summarize_gpus
from itwin_profile.analysis.job_record import record_of
from itwin_profile.analysis.results import GPUSummary, Summary
from itwin_profile.common.arithmetic import ratio, times, total, weighted_mean
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.units import format_ranks
from itwin_profile.delivery.series import step_of
from itwin_profile.delivery.tracked_jobs import ENDING_TAG, METHOD_TAG, METRIC_KEYS, waste_tag
from itwin_profile.loggers.entries import Metrics, Params, Tags, with_prefix
from itwin_profile.loggers.mlflow.addresses import REPORT, REPORT_NAME, page_of
from itwin_profile.loggers.mlflow.client import Client, Run
from itwin_profile.loggers.mlflow.runs import DESCRIPTION_TAG, MADE_TAG
from itwin_profile.loggers.mlflow.writer import RunWriter
from itwin_profile.recording.events import Start
from itwin_profile.recording.reader import Stream
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.curves import job_curves, launches
from itwin_profile.views.answer import banners, verdict
from itwin_profile.views.markdown import as_markdown

_SHARE_TAG = "itwin_profile.share."
_DESCRIBED_TAG = "itwin_profile.description"  # a checksum, which tells our description from the user's
_REPORT_TAG = "itwin_profile.report"  # how much of the job its report takes in
_MAX_DESCRIPTION_LENGTH = 4000
_STEADY_FIGURES = (
    "step_time_s",
    "samples_per_s",
    "tokens_per_s",
    "energy_per_sample_J",
    "energy_per_token_J",
    "mfu_percent",
)
_CURVE_KEYS = ("job_gpu_power_W", "job_gpu_utilization_percent")
_OUR_KEY = re.compile(r"(^|/)(epoch_)?(gpu|cpu|host|job)_|^epoch_(duration_s|\w+_per_\w+)$")
_ORDER_KEY = "job_gpu_hours"  # Every job has it, so its step shows how much of the job the totals take in.


def totals_point(summary: Summary, calls: list[Call]) -> Metrics:
    footprint, gpus, record = summary.footprint, summary.gpus, record_of(summary)
    values = {
        **{key: getattr(record, name) for name, key in METRIC_KEYS.items()},
        "job_mean_gpu_power_W": ratio(
            total([times(gpu.mean_power_W, gpu.duration_s) for gpu in gpus]), summary.duration_s
        ),
        "job_peak_gpu_memory_MiB": max(
            (gpu.peak_memory_MiB for gpu in gpus if gpu.peak_memory_MiB is not None), default=None
        ),
        "job_node_energy_J": summary.node_energy_J,
        "job_cost": footprint.cost if footprint else None,
    }
    values.update({f"job_{name}": getattr(summary.steady, name, None) for name in _STEADY_FIGURES})
    return _point(values, _share(calls), _prefix_of(calls))


def write_totals(writer: RunWriter, summary: Summary, calls: list[Call]) -> bool:
    """Returns False if the run has a fuller view of the job, which then stands."""
    totals, prefix = totals_point(summary, calls), _prefix_of(calls)
    run = writer.client.get_run(writer.run.run_id)
    written = run.latest.get(prefix + _ORDER_KEY)
    order = (totals.step, totals.timestamp_ms)
    if written and (written.step, written.timestamp_ms) > order:
        return False
    news = {key: value for key, value in totals.values.items() if not _has(run, key, order)}
    tags = {**_tags(summary).values, **_description(summary, run).values}
    if ENDING_TAG in run.tags and not summary.ending:  # That was an earlier attempt's.
        tags[ENDING_TAG] = "none"
    writer.write([totals._replace(values=news), _changed(tags, run)])
    # A point cannot be taken back, so the curves wait until every rank is in them.
    if not summary.missing_ranks and not summary.running:
        until_ms = max(
            (run.latest[key].timestamp_ms for name in _CURVE_KEYS if (key := prefix + name) in run.latest), default=0
        )
        writer.write([with_prefix(point, prefix) for point in _curves(calls) if point.timestamp_ms > until_ms])
    written = writer.client.get_run(run.run_id).latest.get(prefix + _ORDER_KEY)
    return not written or (written.step, written.timestamp_ms) <= order


def copy_trainers_log(writer: RunWriter, first_worker: Run, prefix: str) -> None:
    """Put the first rank's params and last figures on a job run of ours, so that one row of MLflow's table has all."""
    run = writer.client.get_run(writer.run.run_id)
    if MADE_TAG not in run.tags or first_worker.run_id == run.run_id:
        return
    own = (point for point in first_worker.latest.values() if not _OUR_KEY.search(point.key.removeprefix(prefix)))
    news = [point for point in own if not _has(run, point.key, (point.step, point.timestamp_ms))]
    points = [Metrics({point.key: point.value}, point.step, point.timestamp_ms) for point in news]
    params = {key: text for key, text in first_worker.params.items() if key not in {*run.params, "global_rank"}}
    writer.write([Params(params), *points])


def write_share(writer: RunWriter, calls: list[Call]) -> None:
    """Put a rank's energy on its worker run, from which any machine can total the job with no artifact store."""
    sensors = {trace.device["uuid"]: trace.sensor_uuid for call in calls for trace in call.gpus}
    metered = [gpu for gpu in summarize_gpus(calls) if gpu.energy_J is not None]
    figures = {gpu.uuid: (gpu.energy_J or 0.0, gpu.coverage * gpu.duration_s, gpu.duration_s) for gpu in metered}
    gpus = {sensors[uuid]: [round(figure, 2) for figure in own] for uuid, own in figures.items()}  # A tag is short.
    share = {**_share(calls), "gpus": gpus, "stream": _name(calls[-1].stream)}
    tags = {"gpu_energy_method": _energy_method(metered)}
    if metered:
        tags["gpu_energy_coverage"] = f"{weighted_mean((gpu.coverage, gpu.duration_s) for gpu in metered):.3f}"
    tags[_SHARE_TAG + calls[0].stream.files.stream_id] = json.dumps(share, separators=(",", ":"))
    writer.write([_changed(tags, writer.run)])


def read_shares(workers: list[Run]) -> list[list[dict[str, Any]]]:
    """For each rank that has any, its shares: one for each disk that it has recorded on."""
    shares: list[list[dict[str, Any]]] = [[] for _ in workers]
    for run, own in zip(workers, shares, strict=True):
        for key in (key for key in run.tags if key.startswith(_SHARE_TAG)):
            with suppress_and_log(f"the tracker has cut the tag {key} short"):
                own.append(json.loads(run.tags[key]))
    return list(filter(None, shares))


def are_all_among(shares: list[list[dict[str, Any]]], streams: list[Stream]) -> bool:
    return {share["stream"] for own in shares for share in own} <= set(map(_name, streams))


def write_total_of_shares(writer: RunWriter, shares: list[list[dict[str, Any]]], start: Start) -> None:
    """A first total, until the recordings give the exact one. A GPU that several ranks read counts once."""
    by_sensor: dict[str, list[float]] = {}
    for own in shares:
        for sensor in {sensor for share in own for sensor in share["gpus"]}:
            parts = [share["gpus"][sensor] for share in own if sensor in share["gpus"]]
            by_sensor[sensor] = max(by_sensor.get(sensor, []), [sum(column) for column in zip(*parts, strict=True)])
    if by_sensor:
        energy_J, covered_s, duration_s = map(sum, zip(*by_sensor.values(), strict=True))
        coverage = covered_s / duration_s * min(len(shares) / start.rank.world_size, 1)
        every = [share for own in shares for share in own]
        whole = {
            "seconds": sum(share["seconds"] for share in every) - 1,  # a step below the exact total, which replaces it
            "ended_ms": max(share["ended_ms"] for share in every),
        }
        point = _point(
            {"job_gpu_energy_J": energy_J, "job_gpu_energy_coverage": coverage},
            whole,
            prefix := start.settings.metric_prefix or "",
        )
        written = writer.client.get_run(writer.run.run_id).latest.get(f"{prefix}job_gpu_energy_J")
        if not written or written.step < point.step:
            writer.write([point])


def _name(stream: Stream) -> str:
    return f"{stream.global_rank}/{stream.files.stream_id}"


def _share(calls: list[Call]) -> dict[str, int]:
    ended_ms = round(max(call.end for call in calls) * 1e3)
    return {"seconds": sum(math.ceil(call.duration_s) for call in calls), "ended_ms": ended_ms}


def _point(values: Mapping[str, float | None], share: Mapping[str, int], prefix: str) -> Metrics:
    """MLflow shows the value with the highest step, so the step grows with what the totals take in."""
    known = {prefix + key: value for key, value in values.items() if value is not None}
    return Metrics(known, share["seconds"], share["ended_ms"])


def _prefix_of(calls: list[Call]) -> str:
    return calls[-1].stream.start.settings.metric_prefix or ""


def has_report(client: Client, job: Run, calls: list[Call]) -> bool:
    """Whether the job run has a report of these very calls."""
    is_current = client.get_run(job.run_id).tags.get(_REPORT_TAG) == json.dumps(_share(calls))
    return is_current and REPORT_NAME in client.list_artifacts(job, "")


def link_report(writer: RunWriter, summary: Summary, calls: list[Call]) -> None:
    description = _description(summary, writer.client.get_run(writer.run.run_id), has_report=True)
    writer.write([description, Tags({_REPORT_TAG: json.dumps(_share(calls))})])


def _changed(tags: Mapping[str, str], run: Run) -> Tags:
    return Tags({key: value for key, value in tags.items() if run.tags.get(key) != value})


def _description(summary: Summary, run: Run, has_report: bool = False) -> Tags:
    """The verdict and the top findings, on a run that we made and that nobody else has described."""
    now = run.tags.get(DESCRIPTION_TAG, "")
    if MADE_TAG not in run.tags or (now and _checksum(now) != run.tags.get(_DESCRIBED_TAG)):
        return Tags({})
    link = f"[Open the GPU report]({page_of(run, REPORT)}). "  # First, since MLflow folds a long description.
    lead = as_markdown(" ".join([*map(str, banners(summary)), verdict(summary)]))[: _MAX_DESCRIPTION_LENGTH // 2]
    messages = [each.message for each in summary.findings] + [each.message for each in summary.opportunities]
    findings = (f"{number}. {as_markdown(text.replace('`', ''))}" for number, text in enumerate(messages[:3], 1))
    if has_report or link in now:
        lead = link + lead
    text = "\n".join([lead, "", *findings]).strip()[:_MAX_DESCRIPTION_LENGTH]
    return Tags({DESCRIPTION_TAG: text, _DESCRIBED_TAG: _checksum(text)})


def _checksum(text: str) -> str:
    """It is stored in MLflow, so it must stay the one that releases have written."""
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _has(run: Run, key: str, order: tuple[int, int]) -> bool:
    return key in run.latest and (run.latest[key].step, run.latest[key].timestamp_ms) == order


def _energy_method(gpus: list[GPUSummary]) -> str:
    methods = {gpu.energy_method for gpu in gpus if gpu.energy_J is not None} or {"unavailable"}
    return methods.pop() if len(methods) == 1 else "mixed"


def _tags(summary: Summary) -> Tags:
    no_missing_ranks = "none" if summary.knows_all_ranks else "unknown"
    return Tags(
        {
            **({"job_restarts": str(summary.restarts)} if summary.restarts else {}),
            **({ENDING_TAG: summary.ending.kind} if summary.ending else {}),
            "gpu_verdict": f"{summary.ending.title} {summary.ending.message}" if summary.ending else summary.verdict,
            "gpu_findings": ", ".join(finding.kind for finding in summary.findings) or "none",
            "gpu_opportunities": ", ".join(each.kind for each in summary.opportunities) or "none",
            **waste_tag(record_of(summary)),
            METHOD_TAG: _energy_method(summary.gpus),
            "job_missing_ranks": format_ranks(summary.missing_ranks) if summary.missing_ranks else no_missing_ranks,
        }
    )


def _curves(calls: list[Call]) -> list[Metrics]:
    points: list[Metrics] = []
    for launch in launches(calls):
        first_step = points[-1].step + 1 if points else 0
        own = launch_curves(launch, launch[0].stream.start.settings.warmup_time)
        points += [point._replace(step=first_step + point.step) for point in own]
    return points


def launch_curves(launch: list[Call], warmup_s: float) -> list[Metrics]:
    """The total power and mean utilisation of calls that ran together."""
    settings, points = launch[0].stream.start.settings, []
    curves = job_curves(launch, settings.logged_interval_s, warmup_s)
    for number, (end, *pair) in enumerate(
        zip(curves.edges[1:], curves.power_W, curves.utilization_percent, strict=True)
    ):
        named = zip(_CURVE_KEYS, pair, strict=True)
        values = {key: round(float(value), 3) for key, value in named if not math.isnan(value)}
        points.append(Metrics(values, step_of(number, settings), round(end * 1e3), "time"))
    return points
