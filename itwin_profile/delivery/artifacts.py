"""Recordings as artifacts of the job run, which lets ranks share them with no common disk."""

import shutil
import tempfile
from pathlib import Path

from itwin_profile.errors import RecordingError
from itwin_profile.loggers.mlflow.client import Client, Run
from itwin_profile.loggers.mlflow.target import PARENT_TAG
from itwin_profile.recording.layout import MAX_FILE_BYTES, rank_folder
from itwin_profile.recording.reader import Recording, Stream, read_streams

_FOLDER = "recording"


def upload(client: Client, job: Run, streams: list[Stream]) -> None:
    """Upload the measurements of one rank's folder, except those that are there already."""
    folder = f"{_FOLDER}/{rank_folder(Path(), streams[0].global_rank)}"
    sizes = client.list_artifacts(job, folder)
    for stream in (stream for stream in streams if stream.start.kind == "measurement"):
        for path in stream.files.existing():
            if sizes.get(path.name, 0) < path.stat().st_size:
                with tempfile.TemporaryDirectory(prefix="itwin-profile-") as copies:  # It must not grow on the way.
                    client.upload_artifact(job, Path(shutil.copy(path, copies)) if stream.is_live else path, folder)


def uploaded_ranks(client: Client, job: Run) -> list[str]:
    return list(client.list_artifacts(job, _FOLDER))


def download(client: Client, job: Run, into: Path, job_folder: Path | None = None) -> list[Stream]:
    """The uploaded streams, less those that `job_folder` has at least as much of."""
    for rank in uploaded_ranks(client, job):
        sizes = client.list_artifacts(job, f"{_FOLDER}/{rank}")
        for name in (name for name, size in sizes.items() if size > MAX_FILE_BYTES):
            raise RecordingError(f"{rank}/{name} is larger than {MAX_FILE_BYTES // 10**9} GB, the limit of a download")
        on_disk = {path.name: path.stat().st_size for path in (job_folder / rank).glob("*.*")} if job_folder else {}
        wanted = {name.partition(".")[0] for name, size in sizes.items() if on_disk.get(name, -1) < size}
        for name in (name for name in sizes if name.partition(".")[0] in wanted):
            client.download_artifact(job, f"{_FOLDER}/{rank}/{name}", into)
    return read_streams(into / _FOLDER)


def download_recording(client: Client, run_id: str, into: Path) -> Recording:
    """The recording of a job run, or of the job to which a worker run belongs."""
    run = client.get_run(run_id)
    if not uploaded_ranks(client, run) and PARENT_TAG in run.tags:
        run = client.get_run(run.tags[PARENT_TAG])
    if not (streams := download(client, run, into)):
        raise RecordingError(f"run {run_id} has no recording; `itwin-profile sync` uploads one from the job's folder")
    return Recording(into / _FOLDER, streams)
