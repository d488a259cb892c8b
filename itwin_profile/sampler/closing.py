"""The end of a call: close the recording, and deliver the rest."""

from itwin_profile.delivery.routing import backlog_notice
from itwin_profile.messages import TRACKER, Done
from itwin_profile.notices import Notify
from itwin_profile.sampler.dispatch import Dispatch
from itwin_profile.sampler.measurement import Measurement


def conclude(
    measurement: Measurement,
    dispatch: Dispatch,
    at: float,
    outcome: str,
    flush_s: float,
    finish_s: float | None = None,
) -> Done:
    """With `finish_s`, also upload and total the job, in what is left of `flush_s` and that much more."""
    measurement.end(at, outcome)
    files = measurement.writer.close()
    undelivered = dispatch.flush(outcome, at + flush_s)
    if finish_s is not None and dispatch.target and TRACKER not in undelivered:
        dispatch.finish_job(files, at + flush_s + finish_s)
    return Done(files.folder.parent, measurement.brief(), undelivered)


def tell_to_sync(done: Done, notify: Notify) -> None:
    if TRACKER in done.undelivered:
        notify(backlog_notice(done.job_folder))
