"""Recordings as artifacts of the job run, which lets ranks share them with no common disk."""

from pathlib import Path
from typing import Any

from itwin_profile.delivery.run_tree import PARENT_TAG
from itwin_profile.errors import RecordingError
from itwin_profile.recording.reader import Recording, Stream, read_streams

RECORDING_FOLDER = "recording"


def upload(client: Any, job_run_id: str, streams: list[Stream]) -> None:
    """Upload one rank's measurements, except those that are there already."""
    folder = f"{RECORDING_FOLDER}/{streams[0].files.folder.name}"
    sizes = {Path(each.path).name: each.file_size for each in client.list_artifacts(job_run_id, folder)}
    for files in (stream.files for stream in streams if stream.start.kind == "measurement"):
        # The events go last: a reader finds a stream by them, and then has all of it.
        for path in (files.samples, files.profile, files.events):
            if path.exists() and (sizes.get(path.name) or 0) < path.stat().st_size:
                client.log_artifact(job_run_id, str(path), folder)


def uploaded_ranks(client: Any, job_run_id: str) -> int:
    return len(client.list_artifacts(job_run_id, RECORDING_FOLDER))


def download(client: Any, run_id: str, into: Path) -> Recording:
    """The recording of a job run, or of the job to which a worker run belongs."""
    job_run_id = run_id if uploaded_ranks(client, run_id) else client.get_run(run_id).data.tags.get(PARENT_TAG)
    if job_run_id is None or (job_run_id != run_id and not uploaded_ranks(client, job_run_id)):
        raise RecordingError(f"run {run_id} has no recording; `itwin-profile sync` uploads one from the job's folder")
    folder = Path(client.download_artifacts(job_run_id, RECORDING_FOLDER, str(into)))
    return Recording(folder, read_streams(folder))
