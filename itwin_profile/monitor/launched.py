"""The monitors of `run` and `attach`, which learn only later whether what they measure belongs to the job."""

from dataclasses import replace

from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.common.threads import thread_id
from itwin_profile.monitor.gpu_monitor import GPUMonitor
from itwin_profile.recording.events import OUTSIDE
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.sampler.protocol import GPUUse, ProcessTree
from itwin_profile.settings import Settings


class LaunchedMonitor(GPUMonitor):
    """Measures the thread `training_thread`, whichever starts it."""

    def __init__(
        self,
        settings: Settings,
        rank: Rank,
        job: JobIdentity,
        training_thread: int | None = None,
        strategy: str | None = None,
    ) -> None:
        super().__init__([], rank=rank, job=job, strategy=strategy, resolved_settings=settings)
        self.job = job
        self._thread = training_thread or thread_id()

    @property
    def gpu_use(self) -> GPUUse:
        return self._started().gpu_use

    @property
    def files(self) -> StreamFiles | None:
        folder, config = self.job_folder, self._started().config
        return StreamFiles(rank_folder(folder, self.rank.global_rank), config.call_id) if folder and config else None

    def _training_thread(self) -> int:
        return self._thread


class TreeMonitor(LaunchedMonitor):
    """Measures the GPUs of another process and its children. It cannot see their stacks."""

    def __init__(self, settings: Settings, rank: Rank, job: JobIdentity, tree: ProcessTree) -> None:
        super().__init__(replace(settings, idle_causes=False), rank, job, strategy=OUTSIDE)
        self._tree = tree
