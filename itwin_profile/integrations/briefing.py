"""Rank 0 tells the other ranks the job and its trackers, which frameworks keep on rank 0 alone.

It goes through the process group's key-value store. A collective would hang training for ever if one
rank had no callback; this wait ends.
"""

import itertools
import json
import os
import sys
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from itwin_profile.integrations.trackers import MLflowPlace, Outlet, Trackers
from itwin_profile.ranks import JobIdentity

LONGEST_WAIT_S = 30.0
_numbers = itertools.count()


@dataclass(frozen=True)
class Briefing:
    job: JobIdentity
    trackers: Trackers


def give(briefing: Briefing) -> None:
    key, trackers = _next_key(), briefing.trackers
    if (store := _store()) is not None:
        public = replace(trackers, mlflow=trackers.mlflow and trackers.mlflow.without_secrets())
        store.set(key, json.dumps(asdict(replace(briefing, trackers=public))))


def receive(own_tracking_uri: str | None) -> Briefing | None:
    """None where there is no process group, or rank 0 says nothing in time."""
    key, deadline = _next_key(), time.monotonic() + LONGEST_WAIT_S
    if (store := _store()) is None:
        return None
    while not (text := store.compare_set(key, "", "")):  # Unlike `get`, this does not block.
        if time.monotonic() > deadline:
            return None
        time.sleep(0.02)
    content = json.loads(text)
    place, outlets = content["trackers"]["mlflow"], content["trackers"]["outlets"]
    mlflow = MLflowPlace(**place).with_secrets(own_tracking_uri) if place else None
    return Briefing(JobIdentity(**content["job"]), Trackers(mlflow, tuple(Outlet(**each) for each in outlets)))


def _next_key() -> str:
    """Every rank makes the same calls in the same order. torchrun's store outlives a restart."""
    return f"itwin_profile/briefing/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_numbers)}"


def _store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.distributed_c10d._get_default_store()
