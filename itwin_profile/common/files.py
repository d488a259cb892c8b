"""Publishes a file, so that a reader finds all of it or nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def publishing(path: Path, replaces: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which then becomes `path`. Without `replaces`, a file that is there stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file that is replaced has one writer, who reuses a draft that a kill has left. Several may race for a new one.
    draft = path.with_name(f".{path.name}.{'partial' if replaces else os.urandom(6).hex()}")
    try:
        yield draft
        if replaces:
            draft.replace(path)
        else:
            _publish_if_new(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _publish_if_new(draft: Path, path: Path) -> None:
    try:
        with suppress(FileExistsError):
            os.link(draft, path)
    except OSError:  # Some file systems have no links.
        if not path.exists():
            draft.replace(path)
