"""The whole job in one `Summary`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from itwin_profile.analysis.counts import count_notes, padding_percent, step_basis, tokens_include_padding
from itwin_profile.analysis.ending import find_ending, find_live_hang
from itwin_profile.analysis.findings import find
from itwin_profile.analysis.footprint import footprint, with_prices
from itwin_profile.analysis.gpus import summarize_gpus
from itwin_profile.analysis.idle import rank_causes
from itwin_profile.analysis.lost_work import repeated_gpu_hours
from itwin_profile.analysis.memory import peak_host_MiB
from itwin_profile.analysis.opportunities import find_opportunities
from itwin_profile.analysis.phases import summarize_epochs, summarize_phases
from itwin_profile.analysis.ranks import RankData, time_budget
from itwin_profile.analysis.results import Cause, GPUSummary, Summary
from itwin_profile.analysis.slurm_requests import slurm_requests
from itwin_profile.analysis.steady import summarize_steady
from itwin_profile.analysis.verdict import headline, verdict
from itwin_profile.common.arithmetic import grouped, mean_of_known, ratio, times, total, weighted_mean
from itwin_profile.common.units import format_ranks, mean
from itwin_profile.identity.job import Job
from itwin_profile.recording.events import OUTLIVED, UNKNOWN_RANKS
from itwin_profile.recording.reader import Recording, name_in_tracker
from itwin_profile.settings import DEMO_BACKEND, Settings
from itwin_profile.timeline import gpus as timeline
from itwin_profile.timeline.calls import Call, load_calls

LAUNCH = "before and after the ranks"  # as a cause of idle time

_MAX_DAMAGE_NOTES = 10
_MIN_LAUNCH_IDLE_S = 0.05
_SLOW_EVERY_LAUNCH = ("debug_mode", "data_parallel")  # These opportunities are the cause of
_SYMPTOMS = ("launch_bound", "sync_bound", "unexplained_idle")  # these findings.


def summarize(recording: Recording, prices: Mapping[str, Any] | None = None) -> Summary:
    """`prices` overrides the recorded `carbon_intensity`, the other prices, `pue`, `peak_tflops` and `ignore`."""
    return summarize_calls(recording.job_id, load_calls(recording), prices)


def summarize_calls(
    job_id: str, calls: list[Call], prices: Mapping[str, Any] | None = None, one_rank: bool = False
) -> Summary:
    """With `one_rank`, the other ranks are not expected, and so not missing."""
    job = Job.of(call.stream for call in calls)
    missing = [] if one_rank else job.missing_ranks
    rank_calls = [call for call in calls if call.rank is not None]
    by_rank = grouped(rank_calls, lambda call: call.rank or 0)
    ranks = [RankData(by_rank[number], job) for number in sorted(by_rank)]
    latest = rank_calls[-1].stream.start if rank_calls else None
    settings = with_prices(latest.settings if latest else Settings(), prices or {})
    simulations = [event for call in calls for event in call.stream.events("backend") if event["simulated"]]
    follows_job = all(event.get("name") == DEMO_BACKEND for event in simulations)

    gpus = summarize_gpus(calls)
    duration_s = timeline.duration_s(calls)
    launch_s = duration_s - timeline.duration_s(rank_calls)
    run_s = (mean([rank.duration_s for rank in ranks]) if ranks else 0.0) + launch_s
    budget = time_budget(calls, run_s)
    energy_J, cpu_energy_J = total(gpu.energy_J for gpu in gpus), total(timeline.cpu_energy_J(calls))
    gpu_hours = sum(gpu.duration_s for gpu in gpus) / 3600

    sources = {line: text for rank in ranks for line, text in rank.sources.items()}
    spent = [line for rank in ranks for line in rank.spent]
    idle = rank_causes(spent, run_s, len(ranks), sources=sources)
    if launch_s:
        idle = _with_launch(idle, budget.idle_s, ranks)
    groups = grouped(ranks, lambda rank: rank.group).values()
    steps = sum(max(rank.progress.steps for rank in group) for group in groups)  # A group's ranks step together.
    samples = sum(rank.progress.samples for rank in ranks)
    tokens = sum(rank.progress.tokens for rank in ranks)

    steady = summarize_steady(ranks, settings)
    opportunities = find_opportunities(ranks, steady) if follows_job else []
    findings = find(ranks, not job.missing_ranks and not simulations, settings.gpu_hour_price) if follows_job else []
    if any(each.kind in _SLOW_EVERY_LAUNCH for each in opportunities):
        findings = [found for found in findings if found.kind not in _SYMPTOMS]

    stragglers = [rank for rank in ranks for found in findings if (found.kind, found.rank) == ("straggler", rank.rank)]

    has_ended_itself = job.outcome in ("returned", "raised") and not job.is_running
    summary = Summary(
        job_id=job_id,
        name=(latest.job.name or name_in_tracker(rank_calls[-1].stream)) if latest else None,
        outcome=job.outcome,
        complete=bool(ranks) and has_ended_itself and not missing and all(rank.is_complete for rank in ranks),
        running=job.is_running,
        failed=job.outcome == "raised",
        restarts=job.restarts,
        damaged=any(call.stream.damaged_files for call in calls),
        simulated=bool(simulations),
        follows_job=follows_job,
        verdict="",
        started_at=calls[0].start if calls else None,
        strategy=latest.strategy if latest else None,
        world_size=max(
            (max(call.stream.start.rank.world_size, (call.rank or 0) + 1) for call in rank_calls), default=0
        ),
        missing_ranks=missing,
        knows_all_ranks=_knows_all_ranks(calls),
        duration_s=duration_s,
        launch_s=launch_s,
        startup_s=_startup_s(ranks, calls),
        warmup_s=max((call.host.skipped_s for call in rank_calls), default=0.0),
        gpu_hours=gpu_hours,
        gpu_cost=times(settings.gpu_hour_price, gpu_hours) if gpus else None,
        gpu_energy_J=energy_J,
        gpu_energy_coverage=_energy_coverage(gpus, len(ranks), missing),
        gpu_utilization_percent=weighted_mean((gpu.utilization_percent, gpu.duration_s) for gpu in gpus),
        gpu_utilization_coverage=weighted_mean((gpu.utilization_coverage, gpu.duration_s) for gpu in gpus),
        cpu_energy_J=cpu_energy_J,
        footprint=footprint(energy_J, cpu_energy_J, settings),
        idle_s=budget.idle_s,
        waiting_s=budget.waiting_s,
        unmeasured_s=budget.unmeasured_s,
        collective_s=mean_of_known(rank.summary.collective_s for rank in ranks),
        steps=steps,
        samples=samples,
        tokens=tokens,
        step_basis=step_basis(ranks),
        padding_percent=padding_percent(ranks),
        tokens_include_padding=tokens_include_padding(ranks),
        count_notes=count_notes(ranks),
        steps_per_s=ratio(steps or None, duration_s),
        samples_per_s=ratio(samples or None, duration_s),
        tokens_per_s=ratio(tokens or None, duration_s),
        energy_per_step_J=ratio(energy_J, steps),
        energy_per_sample_J=ratio(energy_J, samples),
        energy_per_token_J=ratio(energy_J, tokens),
        steady=steady,
        gpus=gpus,
        ranks=[rank.summary for rank in ranks],
        phases=summarize_phases(rank_calls),
        epochs=summarize_epochs(rank_calls),
        idle=idle,
        time_spent=rank_causes(spent, run_s, len(ranks), idle_only=False, sources=sources),
        findings=[found for found in findings if found.kind not in settings.ignore],
        opportunities=[found for found in opportunities if found.kind not in settings.ignore],
        quality=_quality(job, calls, ranks, gpus, missing),
        ending=find_ending(job, calls),
        hang=find_live_hang(job, calls),
        repeated_gpu_hours=repeated_gpu_hours(job, calls),
        idle_gpu_hours=times(ratio(total([budget.idle_s, budget.waiting_s]), run_s), gpu_hours)
        if follows_job
        else None,
        peak_host_memory_MiB=peak_host_MiB(rank_calls),
        node_energy_J=timeline.node_energy_J(calls),
        node_energy_source=next((node["source"] for call in calls if (node := call.stream.profile.get("node"))), None),
        straggler_steady=summarize_steady(stragglers, settings),
    )
    heading, detail = headline(summary)
    requests = slurm_requests(summary, [call for call in rank_calls if job.facts_of(call.stream) in job.last_attempt])
    return replace(summary, verdict=verdict(summary), headline=heading, headline_detail=detail, slurm_requests=requests)


def _with_launch(causes: list[Cause], idle_s: float | None, ranks: list[RankData]) -> list[Cause]:
    """The idle time that is the job's and no rank's."""
    launch_idle_s = (idle_s or 0.0) - (mean_of_known(rank.summary.idle_s for rank in ranks) or 0.0)
    if launch_idle_s < _MIN_LAUNCH_IDLE_S:
        return causes
    launch = Cause(LAUNCH, "", launch_idle_s, min_seconds=launch_idle_s, max_seconds=launch_idle_s)
    return sorted([*causes, launch], key=lambda cause: -cause.seconds)


def _startup_s(ranks: list[RankData], calls: list[Call]) -> float | None:
    """That of the slowest rank, after whatever the command did before its ranks."""
    startups_s = [rank.startup_s for rank in ranks if rank.startup_s is not None]
    if not startups_s:
        return None
    return max(startups_s) + min(rank.calls[0].start for rank in ranks) - min(call.start for call in calls)


def _knows_all_ranks(calls: list[Call]) -> bool:
    """What a launcher says of its own view does not count, since its ranks measure themselves."""
    doubting = [call for call in calls if call.rank is not None]
    has_doubts = any(event["kind"] == UNKNOWN_RANKS for call in doubting for event in call.stream.events("incident"))
    is_outlived = any(event["kind"] == OUTLIVED for call in calls for event in call.stream.events("incident"))
    return not (has_doubts or is_outlived or _ends_with_exec(calls))


def _ends_with_exec(calls: list[Call]) -> bool:
    """Whether the job went on as a program that nothing measured."""
    return bool(calls) and max(calls, key=lambda call: call.end).stream.last("exec") is not None


def _energy_coverage(gpus: list[GPUSummary], ranks: int, missing: list[int]) -> float | None:
    """A missing rank counts as an unmeasured one of the usual size."""
    own = [gpu for gpu in gpus if gpu.energy_J is not None or not gpu.shared]  # The others are counted with another.
    coverage = weighted_mean((gpu.coverage, gpu.duration_s) for gpu in own)
    return ratio(coverage * ranks, ranks + len(missing)) if coverage else None


def _quality(
    job: Job, calls: list[Call], ranks: list[RankData], gpus: list[GPUSummary], missing: list[int]
) -> list[str]:
    notes = []
    if missing:
        notes.append(f"no recording from {format_ranks(missing)}: the totals leave that out")
    if not ranks:
        notes.append("the recording has no measurement")
    if job.has_unseen_status:
        notes.append("the script ended by `raise SystemExit`, whose status we cannot see: it may have failed")
    for path in sorted(path for call in calls for path in call.stream.damaged_files)[:_MAX_DAMAGE_NOTES]:
        notes.append(f"{path.parent.name}/{path.name} is damaged: the figures lack what could not be read")
    if unfinished := [rank.rank for rank in ranks if not rank.is_complete and not rank.is_damaged]:
        state = "still running" if job.is_running else "stopped before the call ended"
        notes.append(f"{format_ranks(unfinished)}: {state}")
    if _ends_with_exec(calls):
        notes.append("the script replaced itself with a program that was not measured; use `run -- python ...`")
    if job.outcome == "returned" and (failed := [rank.rank for rank in ranks if rank.outcome == "raised"]):
        notes.append(f"{format_ranks(failed)} failed, though the command ended with 0")
    if job.restarts:
        notes.append(
            f"restarted {job.restarts} time(s): the totals include every attempt, and not the time between them"
        )
    if unmetered := {rank for gpu in gpus if gpu.energy_J is None and not gpu.shared for rank in gpu.ranks}:
        notes.append(f"no energy from {format_ranks(unmetered)}: the total lacks it")

    ranks_by_message: dict[str, set[int]] = {}
    for rank in ranks:
        for event in (event for call in rank.calls for event in call.stream.events("incident")):
            if event["device"] is None and event["kind"] != "guess":
                ranks_by_message.setdefault(event["message"], set()).add(rank.rank)
    for message, numbers in ranks_by_message.items():
        notes.append(message if len(ranks) == 1 else f"{format_ranks(numbers)}: {message}")
    return notes
