"""Gives the totals of a job of several ranks to the loggers that are not for MLflow."""

from collections.abc import Sequence
from pathlib import Path

from itwin_profile.analysis.summary import summarize_calls
from itwin_profile.common.log import Warn, suppress_and_warn
from itwin_profile.delivery.closing import wait_for_other_ranks
from itwin_profile.delivery.exporters import load_logger
from itwin_profile.delivery.job_totals import totals_point
from itwin_profile.recording.reader import open_recording
from itwin_profile.timeline.calls import load_calls


def give_totals(job_folder: Path, pickled_loggers: Sequence[bytes], warn: Warn) -> None:
    """They are of the ranks that this disk has, and their coverage says if any is missing."""
    wait_for_other_ranks(job_folder)
    recording = open_recording(job_folder)
    calls = load_calls(recording)
    totals = totals_point(summarize_calls(recording.job_id, calls), calls)
    for logger in map(load_logger, pickled_loggers):
        logger.is_for_job = True
        with suppress_and_warn(f"{type(logger).__name__} does not get the job's totals", warn):
            logger.create_logger_context(rank=0, job_id=recording.job_id)
            logger.log_metrics(totals)
            logger.destroy_logger_context()
