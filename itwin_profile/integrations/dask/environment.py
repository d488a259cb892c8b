"""Tells Lightning about the ranks that `run_dask_clustered` has started."""

from typing import Any

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import DDPStrategy

from itwin_profile.errors import ConfigError
from itwin_profile.integrations.dask.placement import require_running_rank, running_rank


class DaskClusterEnvironment(ClusterEnvironment):
    """Create it inside `func`, and build the Trainer from `trainer_arguments`.

    It also works as a plugin of a Trainer whose `devices` times `num_nodes` is the number of workers.
    """

    def __init__(self) -> None:
        self._info = require_running_rank("DaskClusterEnvironment")
        self._local_rank, self._node_rank = self._info.local_rank, self._info.node_rank
        self._trainer_knows_device = False

    def trainer_arguments(self, **ddp_arguments: Any) -> dict[str, Any]:
        """For DDP on this worker's own GPU, or its CPU. `ddp_arguments` go to `DDPStrategy`."""
        device = torch.device(self._info.device)
        self._trainer_knows_device = True
        ddp_arguments.setdefault("process_group_backend", self._info.backend)
        return {
            "accelerator": device.type,
            "devices": 1 if device.type == "cpu" else [device.index],
            "num_nodes": self._info.world_size,
            "strategy": _OneDeviceDDPStrategy(cluster_environment=self, **ddp_arguments),
        }

    @staticmethod
    def detect() -> bool:
        return running_rank() is not None

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._info.master_addr

    @property
    def main_port(self) -> int:
        return self._info.master_port

    def world_size(self) -> int:
        return self._info.world_size

    def global_rank(self) -> int:
        return self._info.rank

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank

    def set_world_size(self, size: int) -> None:
        """The cluster has decided it."""

    def set_global_rank(self, rank: int) -> None:
        """The cluster has decided it."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        size = self._info.world_size
        if num_devices * num_nodes != size:
            raise ConfigError(
                f"the Trainer has devices={num_devices} and num_nodes={num_nodes}, but the job has {size} ranks; "
                "use Trainer(**DaskClusterEnvironment().trainer_arguments())"
            )
        if not self._trainer_knows_device:
            # Lightning's strategies index their devices by local rank, so it has to fit the Trainer's layout.
            self._node_rank, self._local_rank = divmod(self._info.rank, num_devices)


class _OneDeviceDDPStrategy(DDPStrategy):
    """Each rank has one device whatever its local rank, so nodes may differ in their number of workers."""

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[0]
