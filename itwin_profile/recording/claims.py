"""Which of the processes that one `run` starts are one job.

Those that train one after another add to the launch's job. A group that trains while another does is a job of
its own. They settle that through small files, which needs no server and no lock, and works across nodes.
"""

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from itwin_profile.common.machine import announce_on_machine, announced
from itwin_profile.common.processes import is_running
from itwin_profile.common.ranks import JobIdentity
from itwin_profile.common.threads import thread_id
from itwin_profile.recording.layout import new_id

_VARIABLE = "_ITWIN_PROFILE_LAUNCH"
_FOLDER_PREFIX = ".claims-"


class Claim(NamedTuple):
    """A group's hold on a job. A later claim with the same `number` replaces it."""

    number: int  # of the job, from 1
    serial: int
    job_id: str
    group: str
    holder: str  # the thread that made it; empty once the group is done

    @property
    def is_held(self) -> bool:
        host, pid, _ = self.holder.rsplit("/", 2) if self.holder else ("", "", "")
        return bool(host) and (host != socket.gethostname() or is_running(int(pid)))


@dataclass(frozen=True)
class Launch:
    """What `run` hands down, through the environment, to every process below it."""

    job: JobIdentity
    folder: str  # of the claims
    measured: tuple[str, ...] = ()  # the threads above that `run` measures, the nearest last
    nearest_job: JobIdentity | None = None  # that of the nearest

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> "Launch | None":
        if _VARIABLE not in env:
            return None
        job, folder, measured, nearest = json.loads(env[_VARIABLE]).values()
        return cls(JobIdentity(**job), folder, tuple(measured), nearest and JobIdentity(**nearest))

    @classmethod
    def begin(cls, job: JobIdentity, savedir: str) -> "Launch":
        return cls(job, str(Path(savedir, job.job_id, _FOLDER_PREFIX + new_id())))

    @property
    def first_stream_id(self) -> str:
        """Every stream of this launch sorts after it."""
        return Path(self.folder).name.removeprefix(_FOLDER_PREFIX)

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def claims(self) -> list[Claim]:
        """Oldest first, for each job."""
        with suppress(OSError):  # A savedir that cannot be written has none.
            paths = [path for path in Path(self.folder).iterdir() if not path.name.startswith(".")]
            return sorted(Claim(*json.loads(path.read_text())) for path in paths)
        return []

    def held_claims(self) -> list[Claim]:
        return [claim for claim in {each.number: each for each in self.claims()}.values() if claim.is_held]

    def claim(self, group: str, holder: str, is_distributed: bool) -> JobIdentity:
        """The job of a thread's group. Ranks take the job over from the script that started them."""
        while True:
            claims = self.claims()
            latest = {each.number: each for each in claims}
            number = next((each.number for each in reversed(claims) if each.group == group), None)
            if number is not None and latest[number].group == group and latest[number].holder:
                return self._job(number)
            if number is None or latest[number].group != group:
                first = latest.get(1)
                is_free = not first or (len(latest) == 1 and not first.is_held)
                number = (
                    1 if is_free or (first and is_distributed and first.holder in self.measured) else len(latest) + 1
                )
            serial = latest[number].serial + 1 if number in latest else 0
            if self._publish(Claim(number, serial, self._job(number).job_id, group, holder)):
                return self._job(number)

    def release(self, holder: str) -> None:
        for claim in self.held_claims():
            if claim.holder == holder:
                self._publish(claim._replace(serial=claim.serial + 1, holder=""))

    def note_other_job(self, job_id: str) -> None:
        """The ranks have agreed with those of another node's launch on its job."""
        publish_once(Path(self.folder, f".job-{job_id}"), "")

    def job_ids(self) -> list[str]:
        others = [path.name.removeprefix(".job-") for path in Path(self.folder).glob(".job-*")]
        return list(dict.fromkeys([self.job.job_id, *(each.job_id for each in self.claims()), *others]))

    def _job(self, number: int) -> JobIdentity:
        if number == 1:
            return self.job
        return replace(
            self.job, job_id=f"{self.job.job_id}-{number}", name=self.job.name and f"{self.job.name}-{number}"
        )

    def _publish(self, claim: Claim) -> bool:
        """False if another process was faster."""
        text = json.dumps(claim)
        return publish_once(Path(self.folder, f"{claim.number}.{claim.serial}"), text) == text


@cache
def announce_measured(claims_folder: str, pid: int) -> socket.socket:
    """Tell `run` that this process measures itself. That holds until it exits, as its GPU context does."""
    return announce_on_machine(claims_folder, str(pid))


def measured_pids(claims_folder: str) -> set[int]:
    return set(map(int, announced(claims_folder)))


def this_thread() -> str:
    return f"{socket.gethostname()}/{os.getpid()}/{thread_id()}"


def publish_once(path: Path, text: str) -> str:
    """Write a file, whole, unless it exists. Returns what it then holds, or `text` if the disk refuses."""
    draft = path.with_name(f".draft-{os.urandom(6).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text)
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
        return path.read_text()
    except OSError:
        return text
