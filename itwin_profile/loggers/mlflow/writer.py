"""Writes entries to one run, within MLflow's limits, and past whatever the tracker refuses."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from itwin_profile.common.retry import FailurePolicy, RefusedError
from itwin_profile.loggers.entries import Artifact, Entry, Metrics, Tags
from itwin_profile.loggers.mlflow.client import Client, Point, Run

_MAX_TEXTS = 100


class _Limits(NamedTuple):
    """What a tracker takes."""

    key_length: int = 250
    value_length: int = 5000
    points: int = 900  # in one request, which may hold 1,000 in all


_AZURE_LIMITS = _Limits(100, 1000, 250)
Item = TypeVar("Item", bound=tuple[Any, ...])


def legal_key(key: str, max_length: int = _Limits().key_length) -> str:
    """The nearest key that MLflow takes."""
    parts = (re.sub(r"[^\w. -]", "_", part) for part in str(key)[:max_length].split("/") if part.strip("."))
    return "/".join(parts).lstrip(".") or "_"


class RunWriter:
    """Writes to one run in few requests. With a `policy`, a refused key is skipped; without, it raises."""

    def __init__(self, client: Client, run: Run, policy: FailurePolicy | None = None) -> None:
        self.client, self.run, self._policy = client, run, policy
        self._limits = _AZURE_LIMITS if client.tracking_uri.startswith("azureml:") else _Limits()

    def write(self, entries: Sequence[Entry]) -> None:
        """Tags arrive last, so one of them can say that the rest has arrived. Artifacts are left to `upload`."""
        points: list[Point] = []
        params: dict[str, str] = {}
        tags: dict[str, str] = {}
        for entry in (entry for entry in entries if not isinstance(entry, Artifact)):
            for name, value in entry.values.items():
                key = legal_key(name, self._limits.key_length)
                if isinstance(entry, Metrics):
                    points.append(Point(key, entry.values[name], entry.timestamp_ms, entry.step))
                    continue
                text = str(value)[: self._limits.value_length]
                if isinstance(entry, Tags):
                    tags[key] = text
                elif self.run.params.get(key, params.get(key, text)) != text:  # MLflow cannot change a param.
                    tags[legal_key(f"changed_param.{key}", self._limits.key_length)] = text
                elif key not in self.run.params:
                    params[key] = text
        for some in _chunks(list(params.items()), _MAX_TEXTS):  # On their own: a changed one would cost the metrics.
            self._send(some, lambda items: self.client.log_batch(self.run.run_id, [], dict(items), {}))
            self.run.params.update(some)
        *earlier, last = _chunks(points, self._limits.points) or [[]]
        first_tags, *more_tags = _chunks(list(tags.items()), _MAX_TEXTS) or [[]]
        batches: list[list[Any]] = [*earlier, [*last, *first_tags], *more_tags]
        for batch in filter(None, batches):
            self._send(batch, self._log)
        self.run.tags.update(tags)

    def upload(self, artifact: Artifact) -> None:
        """Upload a file, or a folder with all that is in it. A recording may have been copied without them."""
        root = Path(artifact.path)
        for path in filter(Path.is_file, [root, *sorted(root.rglob("*"))]):
            folder = PurePosixPath(artifact.folder or "", *path.relative_to(root.parent).parts[:-1])
            self.client.upload_artifact(self.run, path, "/".join(folder.parts))

    def _log(self, items: list[Any]) -> None:
        points = [item for item in items if isinstance(item, Point)]
        self.client.log_batch(self.run.run_id, points, {}, dict(items[len(points) :]))
        self.run.latest.update({point.key: point for point in points})

    def _send(self, items: list[Item], request: Callable[[list[Item]], None], is_part: bool = False) -> None:
        """After a refusal, send the halves, by key and then by point, until what is refused stands alone."""
        try:
            request(items)
        except RefusedError as error:
            if self._policy is None:
                raise
            if not is_part and self.client.get_run(self.run.run_id).is_deleted:
                raise RefusedError(f"the run {self.run.run_id} is deleted") from error
            keys = list(dict.fromkeys(item[0] for item in items))
            if len(items) == 1 or (len(keys) == 1 and keys[0] in self._policy.skipped - self.run.latest.keys()):
                return self._policy.skip(keys[0], error)
            first_keys = set(keys[: len(keys) // 2])
            is_first = [item[0] in first_keys if first_keys else 2 * n < len(items) for n, item in enumerate(items)]
            for half in (True, False):
                self._send([item for item, side in zip(items, is_first, strict=True) if side == half], request, True)


def _chunks(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
