"""Logs to TensorBoard's event files."""

import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from itwin_profile.common.redaction import redact_params
from itwin_profile.errors import ConfigError, import_extra
from itwin_profile.loggers.base import DEFAULT_SAVEDIR, Logger, subfolder
from itwin_profile.loggers.entries import Metrics
from itwin_profile.loggers.files import save_item


class TensorBoardLogger(Logger):
    """Writes to `savedir`/tensorboard/rank-<n>, with neither torch nor TensorFlow, whatever `framework` says.

    Samples go to runs of their own, <job id>/gpu-rank-<n>: their steps are seconds, and TensorBoard would take
    them for a restart of the run in which steps are the user's.
    """

    takes_job_totals = True

    def __init__(
        self,
        savedir: str | Path = DEFAULT_SAVEDIR,
        log_freq: int | str = "epoch",
        framework: str = "pytorch",
        log_on_workers: int | Sequence[int] | None = None,
    ) -> None:
        if str(framework).lower() not in ("pytorch", "tensorflow"):
            raise ConfigError(f"framework must be 'pytorch' or 'tensorflow', not {framework!r}")
        import_extra("tensorboard", "tensorboard")
        super().__init__(subfolder(savedir, "tensorboard"), log_freq, log_on_workers)
        self.framework = framework
        self.has_folder_per_job = True  # False where `savedir` is one job's already
        self._job_id = ""
        self._writer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}

    @property
    def _folder(self) -> Path:
        return self.savedir / self._job_id / f"gpu-{self._place}" if self.in_sampler else self.savedir / self._place

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        super().create_logger_context(rank)
        self._job_id = kwargs.get("job_id", "") if self.has_folder_per_job else ""
        if self.should_log() and self._writer is None:
            self._writer = EventFileWriter(str(self._folder), flush_secs=5)

    def destroy_logger_context(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
        super().destroy_logger_context()

    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not self._accepts(kind, batch_idx):
            return
        if kind == "metric":
            self._write([{"tag": identifier, "simple_value": float(item)}], step)
        elif kind == "param":
            self._write([_text(f"params/{name}", value) for name, value in redact_params({identifier: item}).items()])
        elif kind == "text":
            self._write([_text(identifier, str(item))], step)
        else:
            path = save_item(item, identifier, kind, self._folder / "files")
            if kind in ("figure", "image") and path.suffix == ".png":
                self._write([_image(identifier, path.read_bytes())], step)

    def log_metrics(self, metrics: Metrics) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in metrics.values.items()]
        self._write(values, metrics.step, metrics.timestamp_ms / 1e3)

    def _write(self, values: list[dict[str, Any]], step: int | None = None, unix_time: float | None = None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=unix_time or time.time(), step=step or 0, summary={"value": values}))


def _text(tag: str, text: str) -> dict[str, Any]:
    tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}


def _image(tag: str, png: bytes) -> dict[str, Any]:
    width, height = struct.unpack(">II", png[16:24])
    return {"tag": tag, "image": {"width": width, "height": height, "encoded_image_string": png}}
