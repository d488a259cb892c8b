from pathlib import Path
from typing import Annotated

import typer

from itwin_profile.cli.options import Job, TrackingUri, open_job, writing
from itwin_profile.settings import Settings


def export(
    job: Job = Settings.savedir,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default <job id>.csv.")] = None,
    file_format: Annotated[str | None, typer.Option("--format", help="csv or parquet; by default the file's.")] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write a job's samples as one table, in CSV or Parquet."""
    from itwin_profile.views.export import export as write_table

    chosen = (file_format or (output.suffix.lstrip(".") if output else "csv")).lower()
    with open_job(job, tracking_uri) as recording:
        path = output or Path(f"{Path(recording.job_id).name}.{chosen}")
        with writing(path):
            rows = write_table(recording, path, chosen)
    print(f"{path}: {rows:,} rows")
