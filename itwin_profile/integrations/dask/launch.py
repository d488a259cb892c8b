"""`run_dask_clustered`: checks a job, runs it on the workers, and brings back results and measurements."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle
from distributed import Client, Future

from itwin_profile.common.log import warn
from itwin_profile.errors import ConfigError
from itwin_profile.integrations.dask.coordinator import Coordinator, OnProgress
from itwin_profile.integrations.dask.measuring import keep_recordings, plan_monitors, summarize_recordings
from itwin_profile.settings import SETTING_NAMES

if TYPE_CHECKING:
    from itwin_profile.analysis.results import Summary

R = TypeVar("R")


class JobResults(list[R]):
    """What each rank returned, in rank order, with the measurements of them all."""

    def __init__(self, results: Iterable[R], summary: "Summary | None", job_folder: Path) -> None:
        super().__init__(results)
        self.summary = summary
        self.job_folder = job_folder


def run_dask_clustered(
    func: Callable[..., R],
    client: Client | None = None,
    *,
    monitor: Mapping[str, Any] | None = None,
    workers: Iterable[str | int] | None = None,
    on_progress: OnProgress | None = None,
    stop_timeout: float | None = None,
    **kwargs: Any,
) -> JobResults[R]:
    """Call `func(**kwargs)` once on each worker, all at the same time, and measure them as one job.

    `func` finds its rank in torchrun's variables, and in `meta` if it has that parameter. `monitor`
    holds `GPUMonitor`'s arguments, such as `logger`. `workers` are names or addresses; all by default.
    `on_progress(rank, values)` receives what ranks pass to `report_progress`.

    If a rank raises or its worker dies, the others are stopped and the error is raised here. A worker
    whose rank has not stopped after `stop_timeout` seconds (20 by default) is restarted.
    """
    ours = {"monitor": monitor, "workers": workers, "on_progress": on_progress, "stop_timeout": stop_timeout}
    takes_meta = _check_call(func, kwargs, {name for name, value in ours.items() if value is not None})
    if on_progress is not None and not callable(on_progress):
        raise ConfigError(f"on_progress must be a function of (rank, values), not {on_progress!r}")
    stop_timeout = 20.0 if stop_timeout is None else stop_timeout
    if not isinstance(stop_timeout, int | float) or not stop_timeout > 0:
        raise ConfigError(f"stop_timeout must be a positive number of seconds, not {stop_timeout!r}")
    if (client := current_client() if client is None else client) is None:
        raise ConfigError("there is no Dask client: create a distributed.Client, or pass one as client=")
    addresses = choose_workers(client, workers)
    plan = plan_monitors(monitor)
    _pickle(plan, "the logger")
    futures = {name: value for name, value in kwargs.items() if isinstance(value, Future)}
    values = {name: value for name, value in kwargs.items() if name not in futures}
    work = _pickle((func, values, takes_meta), "func or one of its arguments")

    coordinator = Coordinator(client, addresses, plan, on_progress, stop_timeout)
    try:
        coordinator.run(work, futures)
    except BaseException:
        if any(outcome.recording for outcome in coordinator.outcomes.values()):
            warn(f"the job failed; its samples are in {plan.job_folder}")
        raise
    finally:
        recordings = {rank: outcome.recording for rank, outcome in coordinator.outcomes.items()}
        keep_recordings(plan.job_folder, recordings)
    results = [cloudpickle.loads(coordinator.outcomes[rank].pickled_result) for rank in range(len(addresses))]
    return JobResults(results, summarize_recordings(recordings), plan.job_folder)


def current_client() -> Client | None:
    try:
        client: Client = Client.current()  # type: ignore[no-untyped-call]
    except ValueError:
        return None
    return client


def choose_workers(client: Any, wanted: Iterable[str | int] | None = None) -> list[str]:
    """Their addresses in rank order: node by node, and by name within a node."""
    if not isinstance(client, Client):
        raise ConfigError(f"client must be a distributed.Client, not {client!r}")
    if client.asynchronous or client.status != "running":
        raise ConfigError(f"the Dask client is {'asynchronous' if client.asynchronous else client.status}")
    known = _describe_workers(client)
    if wanted is not None:
        addresses = {str(key): address for address, worker in known.items() for key in (address, worker["name"])}
        names = [str(each) for each in ([wanted] if isinstance(wanted, str | int) else wanted)]
        if unknown := [name for name in names if name not in addresses]:
            raise ConfigError(f"the cluster has no worker {unknown[0]!r}; it has {', '.join(known) or 'none'}")
        if not names:
            raise ConfigError("workers is empty; leave it out to use them all")
        known = {addresses[name]: known[addresses[name]] for name in names}
    if not known:
        raise ConfigError("the Dask cluster has no workers; scale it up, and wait with client.wait_for_workers(n)")

    def place(address: str) -> tuple[str, int, str]:
        name = str(known[address]["name"])
        return known[address]["host"], len(name), name  # 2 comes before 10

    return sorted(known, key=place)


def _describe_workers(client: Any) -> dict[str, dict[str, Any]]:
    # Later releases of distributed list five workers unless they are asked for all.
    everyone = {"n_workers": -1} if "n_workers" in inspect.signature(client.scheduler_info).parameters else {}
    return dict(client.scheduler_info(**everyone)["workers"])


def _check_call(func: Callable[..., Any], kwargs: Mapping[str, Any], given_to_us: set[str]) -> bool:
    """Refuse here what would fail on every worker. Returns whether `func` takes `meta`."""
    if not callable(func) or inspect.iscoroutinefunction(func):
        raise ConfigError(f"func must be an ordinary function, not {func!r}")
    try:
        signature = inspect.signature(func)
    except ValueError:  # Some built-ins have none.
        return False
    bound_already = getattr(func, "keywords", {})
    if both := sorted(given_to_us & signature.parameters.keys() - bound_already.keys()):
        raise ConfigError(
            f"{both[0]}= is an argument of run_dask_clustered, and func has a parameter of that name too; "
            "bind func's with functools.partial"
        )
    takes_meta = "meta" in signature.parameters
    if takes_meta and "meta" in kwargs:
        raise ConfigError("meta= is filled in on each worker with its rank; give your own argument another name")
    try:
        signature.bind_partial(**kwargs)  # First, since an unexpected argument often explains a missing one.
        signature.bind(**kwargs, **({"meta": None} if takes_meta else {}))
    except TypeError as error:
        misplaced = sorted(kwargs.keys() & {"logger", *SETTING_NAMES} - signature.parameters.keys())
        hint = f"; for the monitor, write monitor={{'{misplaced[0]}': ...}}" if misplaced else ""
        raise ConfigError(f"func cannot be called with these arguments: {error}{hint}") from None
    return takes_meta


def _pickle(value: object, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise ConfigError(f"{what} cannot be pickled for the workers: {error}") from error
