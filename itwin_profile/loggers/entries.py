"""The things that are delivered to a destination."""

from typing import Any, NamedTuple

SIMULATED_TAG = "itwin_profile.simulated"


class Metrics(NamedTuple):
    """Values that share a step and an instant."""

    values: dict[str, float]
    step: int
    timestamp_ms: int
    axis: str = "step"  # what `step` counts: "time" for samples, "epoch", our "steps", or the caller's "step"
    phase: str | None = None  # the phase in which most of a sample's interval was spent


class Params(NamedTuple):
    """Values that describe a run, and do not change."""

    values: dict[str, str]


class Tags(NamedTuple):
    """Texts on a run, of which the last counts."""

    values: dict[str, str]
    on_job_too: bool = False


class Artifact(NamedTuple):
    """A file or folder to upload."""

    path: str  # a file or folder
    folder: str | None = None  # where it goes among the run's artifacts


Entry = Metrics | Params | Tags | Artifact
ENTRY_TYPES: dict[str, type[Entry]] = {"Metrics": Metrics, "Params": Params, "Tags": Tags, "Artifact": Artifact}


def with_prefix(entry: Entry, prefix: str | None) -> Entry:
    """Put the keys of our own metrics under a prefix. What the user logs stays as it is."""
    if not prefix or not isinstance(entry, Metrics) or entry.axis == "step":
        return entry
    return entry._replace(values={prefix + key: value for key, value in entry.values.items()})


def log_event(entry: Entry) -> dict[str, Any]:
    """The event that has `entry` delivered."""
    return {"event": "log", "type": type(entry).__name__, **entry._asdict()}
