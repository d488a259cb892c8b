"""Inside a trial's sandbox: makes the change, times some steady steps, and leaves the result in the outbox."""

import atexit
import copy
import json
import os
import sys
import tempfile
import time
from collections.abc import Sized
from dataclasses import asdict
from pathlib import Path
from typing import Any

from itwin_profile.common.cores import cores_of_rank
from itwin_profile.common.ranks import launcher_rank
from itwin_profile.hooks import optimizers
from itwin_profile.hooks.library_calls import FETCH_BATCH, Function, LibraryCall, wrap
from itwin_profile.launch.config import TRIAL_VARIABLE
from itwin_profile.launch.trial.changes import Order, Timing
from itwin_profile.monitor.loader_facts import describe_loader, follow_construction
from itwin_profile.monitor.precision import forbids_tf32, tf32_users
from itwin_profile.monitor.torch_devices import started_cuda
from itwin_profile.recording.steps import FIRST_STEPS, LoaderFacts

_ITERATE = LibraryCall("loaders", "torch.utils.data.dataloader", "DataLoader.__iter__")
_OPEN_STORE = LibraryCall("mlflow_runs", "mlflow.tracking._tracking_service.utils", "_get_store")
_WARM_UP_S = 1.0
_MIN_TIMED_CALLS = 5
_PREFETCHED = 2  # batches for each worker, which are there before they are asked for
_MAX_BATCHES_OF_A_STEP = 256  # With more and no step, the script trains nothing.


def install() -> None:
    probe = _Probe(Order(**json.loads(os.environ[TRIAL_VARIABLE])))
    follow_construction()
    optimizers.on_step(probe.count_step)
    wrap(FETCH_BATCH, probe.counting_batches)
    wrap(_ITERATE, probe.changing_loader)
    wrap(_OPEN_STORE, _without_servers)
    atexit.register(probe.report)


class _Clock:
    """Times the calls that follow a warm-up. The GPU is waited for at both ends."""

    def __init__(self) -> None:
        self.calls = 0
        self._warm_since = 0.0
        self._first: tuple[int, float] | None = None
        self._last_at = 0.0

    @property
    def timed(self) -> tuple[int, float]:
        """The calls and their seconds."""
        return (self.calls - self._first[0], self._last_at - self._first[1]) if self._first else (0, 0.0)

    def tick(self, warm_up_calls: int, seconds: float) -> bool:
        """Whether that was enough."""
        self.calls += 1
        self._last_at = time.monotonic()
        if self.calls <= FIRST_STEPS:
            self._warm_since = self._last_at
        elif self._first is None and self.calls > warm_up_calls and self._last_at - self._warm_since >= _WARM_UP_S:
            self._first = (self.calls, self._finished_at())
        if self.timed[0] < _MIN_TIMED_CALLS or self.timed[1] < seconds:
            return False
        self._last_at = self._finished_at()
        return True

    def _finished_at(self) -> float:
        if cuda := started_cuda():
            cuda.synchronize()
        self._last_at = time.monotonic()
        return self._last_at


class _Probe:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._steps, self._batches = _Clock(), _Clock()
        self._loader: LoaderFacts | None = None  # of the first iterator, or of that which fed the first step
        self._batches_by_dataset: dict[int, Any] = {}
        self._has_reported = False

    def count_step(self, optimizer: Any) -> None:
        if not self._steps.calls:
            self._change_torch()
        if self._steps.tick(self._warm_up_calls, self._order.seconds):
            self.report()

    def counting_batches(self, fetch: Function) -> Function:
        def fetch_and_count(iterator: Any) -> Any:
            batch = self._replayed(fetch, iterator) if self._order.change == "free-loader" else fetch(iterator)
            if not self._steps.calls:
                self._loader = describe_loader(iterator, batch) if iterator._num_yielded == 1 else self._loader
                has_enough = self._batches.tick(self._warm_up_calls, self._order.seconds)
                if has_enough and self._batches.calls > _MAX_BATCHES_OF_A_STEP:
                    self.report()
            return batch

        return fetch_and_count

    def changing_loader(self, iterate: Function) -> Function:
        def change_and_iterate(loader: Any) -> Any:
            options = vars(loader)  # A DataLoader refuses some of them once it is built.
            is_stream = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
            if self._order.change == "workers" and loader.num_workers < self._order.workers:
                options.update(num_workers=self._order.workers, prefetch_factor=loader.prefetch_factor or _PREFETCHED)
                options["persistent_workers"] |= not (is_stream or hasattr(loader.dataset, "set_epoch"))
            elif self._order.change == "pinning":
                options["pin_memory"] = True
            elif self._order.change == "free-loader":
                options.update(num_workers=0, prefetch_factor=None, persistent_workers=False)
            return iterate(loader)

        return change_and_iterate

    def report(self) -> None:
        calls, seconds = (self._steps if self._steps.calls else self._batches).timed
        if self._has_reported or calls < _MIN_TIMED_CALLS or launcher_rank().global_rank:
            return
        self._has_reported, torch, cuda = True, sys.modules["torch"], started_cuda()
        has_tf32 = bool(cuda) and not torch.version.hip and cuda.get_device_capability()[0] >= 8
        timing = Timing(
            calls / seconds,
            self._loader,
            uses_cuda=bool(cuda),
            may_use_tf32=has_tf32 and not (forbids_tf32(torch) or "products" in tf32_users(torch)),
            threads=torch.get_num_threads(),
            cores=cores_of_rank(launcher_rank()),
        )
        partial = Path(self._order.outbox, f"partial-{os.getpid()}")
        partial.write_text(json.dumps(asdict(timing)))
        partial.rename(partial.with_name("timing.json"))

    @property
    def _warm_up_calls(self) -> int:
        return FIRST_STEPS + _PREFETCHED * (self._loader.workers if self._loader else 0)

    def _change_torch(self) -> None:
        """After the script's own set-up, which would undo it."""
        torch = sys.modules["torch"]
        if self._order.change == "threads":
            torch.set_num_threads(self._order.threads)
        elif self._order.change == "tf32":
            torch.set_float32_matmul_precision("high")

    def _replayed(self, fetch: Function, iterator: Any) -> Any:
        """A dataset's first batch, as often as its loader would give batches."""
        if (key := id(iterator._dataset)) not in self._batches_by_dataset:
            self._batches_by_dataset[key] = fetch(iterator)
        elif isinstance(iterator._dataset, Sized) and iterator._num_yielded >= _length(iterator):
            raise StopIteration
        else:
            iterator._num_yielded += 1
        return copy.copy(batch) if not hasattr(batch := self._batches_by_dataset[key], "shape") else batch


def _length(iterator: Any) -> float:
    try:
        return len(iterator)
    except TypeError:  # A stream's sampler has no length.
        return float("inf")


def _without_servers(open_store: Function) -> Function:
    """The sandbox has no network, so a script that logs to a server would fail. It gets an empty store."""
    scratch = f"sqlite:///{tempfile.gettempdir()}/itwin-profile-trial.db"

    def open_local_store(store_uri: str | None = None, *args: Any, **kwargs: Any) -> Any:
        is_local = not store_uri or store_uri.startswith(("sqlite:", "file:")) or ":" not in store_uri
        return open_store(store_uri if is_local and store_uri != "databricks" else scratch, *args, **kwargs)

    return open_local_store
