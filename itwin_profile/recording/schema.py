"""What each kind of event must hold. An event that does not is damaged; unknown kinds and keys are allowed."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from itwin_profile.recording.layout import MAX_CALL_S, MAX_RANKS
from itwin_profile.recording.tallies import LINE, PHASE, PHASE_USAGE

Check = Callable[[Any], bool]


def _number(low: float, high: float) -> Check:
    return lambda value: type(value) in (int, float) and low <= value <= high


def _whole(low: int, high: int) -> Check:
    return lambda value: type(value) is int and low <= value <= high


def _a(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _or_null(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list(check: Check, min_length: int = 0, max_length: float = math.inf) -> Check:
    return lambda value: type(value) is list and min_length <= len(value) <= max_length and all(map(check, value))


def _map(check: Check, key: Check = lambda key: True) -> Check:
    return lambda value: type(value) is dict and all(map(key, value)) and all(map(check, value.values()))


def _record(required: Mapping[str, Check] = {}, **optional: Check) -> Check:
    checks = {**required, **optional}.items()
    return lambda value: (
        type(value) is dict
        and value.keys() >= required.keys()
        and all(check(value[name]) for name, check in checks if name in value)
    )


def _series(check: Check) -> Check:
    shape = _record({"ms": _list(_SIGNED), "values": _list(check)})
    return lambda value: shape(value) and len(value["ms"]) == len(value["values"])


def _is_digits(key: str) -> bool:
    return key.isdecimal() and len(key) < 9


def _is_series(name: Any) -> bool:
    if not _PATH(name):
        return False
    kind, *rest = name
    if kind == LINE:
        return _LOCATION(rest)
    if kind == PHASE_USAGE:
        return len(rest) > 1 and _is_digits(rest[0])
    return bool(rest) or kind != PHASE


_TEXT = _a(str)
_BOOL = _a(bool)
_NAME = _or_null(_a(str))
_SECONDS = _number(-60, MAX_CALL_S)
_AMOUNT = _number(-1, 1e15)
_SIGNED = _number(-1e15, 1e15)
_COUNT = _whole(0, 2**62)
_INTEGER = _whole(-(2**62), 2**62)
_UNIX_TIME = _number(0, 1e11)
_FIGURE = _or_null(_AMOUNT)
_RANK = _whole(0, MAX_RANKS)
_LOCATION = _list(_TEXT, 4, 4)
_PATH = _list(_TEXT, 1)
_USAGE = _map(_list(_SIGNED, 4, 4), _is_digits)
_PROGRESS = dict.fromkeys(("steps", "samples", "tokens"), _INTEGER)
_POWER = _record(lowest_W=_FIGURE, idle_W=_FIGURE, busy_s_by_W=_map(_AMOUNT, _is_digits), idle_while_busy_s=_AMOUNT)
_SENSORS = _record(
    {},
    **dict.fromkeys(("power_period_s", "power_window_s", "utilization_period_s", "utilization_window_s"), _FIGURE),
    **dict.fromkeys(("counter_read_period_s", "counter_to_power", "counter_to_power_error"), _or_null(_SIGNED)),
    read_cost_s=_map(_AMOUNT),
    power_swing_W=_AMOUNT,
)
_SITES = _list(_record({"site": _LOCATION, "totals": _map(_AMOUNT)}))
_STEP_MARK = _list(_number(-60, 1e40), 5, 5)
_STEP_MARKS = _list(_STEP_MARK)
_BINS = _map(_COUNT, lambda key: _is_digits(key) and int(key) < 5000)
_STEP_RECORD = _record(
    {"step_bins": _BINS},
    first=_STEP_MARKS,  # These three are of format 1.
    marks=_STEP_MARKS,
    usage=_USAGE,
    precision=_NAME,
    loader=_or_null(
        _record(
            workers=_COUNT,
            cores=_number(0.01, 1e6),
            first_batch_wait_s=_AMOUNT,
            other_wait_s=_AMOUNT,
            step_bytes=_FIGURE,
            built_at=_NAME,
        )
    ),
    gpu_times=_or_null(
        _record(
            step_bins=_BINS,
            phases_s=_map(_AMOUNT),
            loading_s=_AMOUNT,
            fetching_s=_AMOUNT,
            held_MiB=_list(_AMOUNT, 0, 2),
        )
    ),
    flops_note=_NAME,
    trainer_keys=_list(_TEXT),
    basis=_or_null(_whole(0, 3)),
    masked_tokens=_COUNT,
    padding=_COUNT,
    unmasked_tokens=_COUNT,
    functions=_list(_TEXT),
    computation=_or_null(
        _record(
            {},
            **dict.fromkeys(("weight_bytes", "activation_bytes", "score_bytes", "cores", "queued_cores"), _AMOUNT),
            **dict.fromkeys(("attention_length", "operations", "backward_passes", "threads"), _COUNT),
            flops=_map(_number(0, 1e30)),
            debug_modes=_list(_TEXT),
            fp32_only=_list(_TEXT),
            lines=_map(_list(_TEXT, 2, 2)),
            evaluation_s=_map(_AMOUNT),
        )
    ),
)
_FORMAT_1_TOTALS = {
    **_PROGRESS,
    "phases": _list(_record({"path": _PATH, "count": _COUNT, "seconds": _AMOUNT, "usage": _USAGE})),
    "sites": _SITES,
}
_ENTRIES = {
    "Metrics": _record(
        {"values": _map(_a(int, float)), "step": _a(int), "timestamp_ms": _COUNT}, axis=_TEXT, phase=_NAME
    ),
    "Params": _record({"values": _map(_TEXT)}),
    "Tags": _record({"values": _map(_TEXT)}, on_job_too=_BOOL),
    "Artifact": _record({"path": _TEXT}, folder=_NAME),
}
_EXCERPT = _record(
    {
        "device": _COUNT,
        "places": _list(lambda place: _TEXT(place) or _LOCATION(place)),
        "stack": _series(_COUNT),
        "busy_window_s": _number(0, 60),
        **dict.fromkeys(("busy_share", "instant_power_W", "mean_power_W"), _series(_AMOUNT)),
    }
)
_EVENTS: dict[str, Check] = {
    "start": _record(
        {
            **dict.fromkeys(("kind", "host", "strategy"), _TEXT),
            "job": _record({"job_id": _TEXT}, launched_at=_or_null(_UNIX_TIME), cluster=_NAME, name=_NAME),
            "rank": _record({"global_rank": _RANK, "world_size": _whole(1, MAX_RANKS)}, local_rank=_RANK),
            "unix_time": _UNIX_TIME,
            "pid": _whole(0, 2**31 - 1),
            "settings": _a(dict),
        },
        min_after_warmup_s=_AMOUNT,
        subject=_TEXT,
        format=_COUNT,
        launcher_pid=_or_null(_COUNT),
    ),
    "backend": _record({"simulated": _BOOL}),
    "device": _record(
        {"number": _COUNT, "uuid": _TEXT, "name": _TEXT, "sensor_uuid": _NAME, "shared": _NAME},
        longest_pause_s=_AMOUNT,
        idle_until_s=_SECONDS,
        memory_total_MiB=_FIGURE,
        default_power_limit_W=_FIGURE,
        max_sm_clock_MHz=_FIGURE,
    ),
    "device_dropped": _record({"number": _COUNT}),
    "visible": _record({"uuid": _TEXT, "idle": _BOOL, "power_W": _FIGURE}),
    "neighbours": _record({"device": _COUNT, "pids": _list(_COUNT)}, is_other_job=_BOOL),
    "phase": _record({"number": _COUNT, "path": _TEXT}),
    "epoch": _record({"number": _COUNT, "start_s": _SECONDS, "seconds": _SECONDS}, usage=_USAGE, **_PROGRESS),
    "cut": _record({"elapsed_s": _SECONDS, "sampler": _a(int), "gpus": _map(_list(_SIGNED, 9, 9), _is_digits)}),
    "tally": _record({"number": _COUNT, "name": _is_series}, sources=_map(_TEXT)),
    "first_steps": _record({"marks": _STEP_MARKS}),
    "long_step": _record({"end": _STEP_MARK, "seconds": _SECONDS}),
    "step_sizes": _record({"steps": _list(_list(_AMOUNT, 2, 2))}),
    "pause": _record({"start_s": _SECONDS, "seconds": _SECONDS}),
    "training": _record({"elapsed_s": _SECONDS}),
    "incident": _record({"kind": _TEXT, "message": _TEXT, "device": _or_null(_COUNT)}),
    "source": _record({"problem": _NAME, "is_down": _BOOL}),
    "stall": _record(
        {
            **dict.fromkeys(("start_s", "seconds"), _SECONDS),
            "ended": _BOOL,
            "energy_J": _FIGURE,
            "location": _NAME,
            "stack": _or_null(_list(_TEXT)),
        },
        rank=_or_null(_RANK),
        source=_NAME,
    ),
    "excerpt": lambda event: _EXCERPT(event) and 0 <= max(event["stack"]["values"], default=-1) < len(event["places"]),
    "tracker": _record(
        {"tracking_uri": _TEXT, "experiment_name": _TEXT, "first_rank": _RANK, "owns_runs": _BOOL},
        **dict.fromkeys(("run_name", "run_description", "run_id", "parent_run_id", "experiment_id"), _NAME),
        source_tags=_map(_TEXT),
    ),
    "series": _record({"steps": _map(_COUNT), "totals": _map(_AMOUNT)}),
    "run": _record(
        {"run_id": _TEXT, "tracking_uri": _TEXT, "thread": _a(int), "is_open": _BOOL, "elapsed_s": _SECONDS},
        experiment_id=_NAME,
        sampler=_a(int),
        usage=_USAGE,
    ),
    "failure": _record(
        {"error": _TEXT, "location": _TEXT, "source": _TEXT},
        kind=_TEXT,
        unix_time=_UNIX_TIME,
        full_disk=_NAME,
        is_from_peer=_BOOL,
        is_timeout=_BOOL,
        memory_MiB=_map(_AMOUNT),
        killed_children=_map(_TEXT, _is_digits),
    ),
    "still": _record(
        {"start_s": _SECONDS, "limit_s": _AMOUNT},
        end_s=_or_null(_SECONDS),
        last_step=_COUNT,
        **dict.fromkeys(("location", "source", "cause", "gpu"), _NAME),
        stack=_list(_TEXT),
        other_stacks=_list(_list(_TEXT)),
        worker_lines=_list(_TEXT),
        collectives=_or_null(_map(_list(_INTEGER, 2, 2))),
    ),
    "death": _record(
        {"unix_time": _UNIX_TIME},
        **dict.fromkeys(("signal", "scheduler_reason", "location", "source"), _NAME),
        was_out_of_memory=_BOOL,
        was_sent_to_group=_BOOL,
    ),
    "memory": _record(
        {"elapsed_s": _SECONDS},
        **dict.fromkeys(("host_limit_MiB", "host_reserved_MiB", "shm_free_MiB"), _FIGURE),
        **dict.fromkeys(("torch_allocated_MiB", "torch_reserved_MiB"), _FIGURE),
    ),
    "allocation": _record(
        {},
        **dict.fromkeys(("memory_MiB", "cores", "gpus", "time_s", "tasks"), _FIGURE),
        started_at=_or_null(_UNIX_TIME),
        is_memory_per_core=_BOOL,
    ),
    "checkpoint": _record({"elapsed_s": _SECONDS, "steps": _COUNT}),
    "command": _record({"outcome": _TEXT}),
    "log": lambda event: _TEXT(event.get("type")) and _ENTRIES.get(event["type"], _a(dict))(event),
    "end": _record({"outcome": _TEXT, "elapsed_s": _SECONDS}),
    "profile": _record(
        {},
        **_FORMAT_1_TOTALS,
        elapsed_s=_SECONDS,
        shortest_span_s=_AMOUNT,
        excerpts_s=_AMOUNT,
        idle_cores=_FIGURE,
        node=_record({"energy_J": _AMOUNT, "source": _TEXT}),
        step_record=_STEP_RECORD,
        stage_sites=_map(_SITES),
        worker_lines=_map(_AMOUNT),
        sources=_map(_TEXT),
        devices=_map(_record({"power": _POWER, "sensors": _SENSORS})),
        lowest_power_W=_map(_FIGURE),
        mixed_power_range_W=_or_null(lambda pair: pair == [] or _list(_AMOUNT, 2, 2)(pair)),
    ),
}


def is_valid(event: Any) -> bool:
    return type(event) is dict and _TEXT(event.get("event")) and _EVENTS.get(event["event"], _a(dict))(event)
