"""Delivers whatever a recording has and the tracker lacks. It can be repeated, from any machine."""

import os
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

from itwin_profile.delivery.feed import Feed
from itwin_profile.delivery.run_tree import RunTree
from itwin_profile.delivery.sinks import MLflowSink
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.entries import Entry
from itwin_profile.loggers.mlflow_client import connect
from itwin_profile.loggers.mlflow_target import MLflowTarget, absolute_uri
from itwin_profile.recording.reader import Stream
from itwin_profile.redaction import HIDDEN, redact


def recorded_target(streams: Iterable[Stream]) -> MLflowTarget | None:
    """Where the newest of `streams` that names a tracker was to go."""
    events = [event for stream in streams if (event := stream.last("tracker"))]
    return MLflowTarget(**{each.name: events[-1][each.name] for each in fields(MLflowTarget)}) if events else None


def choose_tracking_uri(streams: list[Stream], given: str | None) -> str:
    """The URI that is given, else the recorded one, else MLFLOW_TRACKING_URI."""
    target, from_environment = recorded_target(streams), os.environ.get("MLFLOW_TRACKING_URI")
    recorded = target.tracking_uri if target else None
    if recorded and from_environment and (redact(from_environment) == recorded or HIDDEN in recorded):
        recorded = from_environment  # It has the credentials that the recording leaves out.
    if uri := given or recorded or from_environment:
        return absolute_uri(uri)
    raise ConfigError("this job was recorded without a tracker: give --tracking-uri, or set MLFLOW_TRACKING_URI")


def sync_rank(
    streams: list[Stream],
    fallback: MLflowTarget,
    takes_over: bool,
    on_batch: Callable[[list[Entry]], None] = lambda batch: None,
) -> RunTree:
    """Deliver one rank's streams to `fallback`'s tracker. `fallback` also places streams that name no tracker."""
    client = connect(fallback.tracking_uri)
    last_owner = None
    for stream in streams:
        target = replace(recorded_target([stream]) or fallback, tracking_uri=fallback.tracking_uri)
        sink = MLflowSink(Feed.of_stream(stream), _without_unknown_runs(client, target), takes_over)
        sink.on_batch = on_batch
        sink.deliver(has_ended=not stream.is_live)
        last_owner = (sink, stream) if target.owns_runs else last_owner
    if last_owner and not last_owner[1].is_live:
        last_owner[0].close(last_owner[1].outcome or "killed", last_owner[1].ended_at)
    assert sink.tree is not None
    return sink.tree


def _without_unknown_runs(client: Any, target: MLflowTarget) -> MLflowTarget:
    """Another tracker does not have the runs that the job was given, and gets a run tree of its own."""
    from mlflow.exceptions import MlflowException

    try:
        for run_id in filter(None, (target.run_id, target.parent_run_id)):
            client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return replace(target, run_id=None, parent_run_id=None, owns_runs=True)
    return target
