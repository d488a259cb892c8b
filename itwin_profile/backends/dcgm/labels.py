"""Which of dcgm-exporter's series are wanted, and whose they are, under all the names that its labels go by."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from itwin_profile.backends.dcgm.prometheus import matches_any
from itwin_profile.settings import Settings

UUID_LABELS = ("UUID", "uuid")
_NODE_LABELS = ("node", "kubernetes_node", "Hostname", "hostname")
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def this_namespace() -> str | None:
    if namespace := os.environ.get("POD_NAMESPACE"):
        return namespace
    with suppress(OSError):
        return _NAMESPACE_FILE.read_text().strip() or None
    return None


def this_pod() -> str:
    return os.environ.get("LIGHTNING_POD_NAME") or os.environ.get("POD_NAME") or socket.gethostname()


@dataclass(frozen=True, order=True)
class GPUPlacement:
    """A GPU, or a MIG instance of one, and the pod that has it."""

    pod: str
    node: str
    index: int
    uuid: str  # of the physical GPU
    instance: str
    namespace: str
    model: str

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> "GPUPlacement":
        def first(*names: str) -> str:
            return next((labels[name] for name in names if labels.get(name)), "")

        # Where Prometheus has renamed the exporter's labels, `pod` and `namespace` are the exporter's own.
        return cls(
            pod=first("exported_pod", "pod"),
            node=first(*_NODE_LABELS, "instance"),
            index=int(index) if (index := first("gpu")).isdecimal() else 0,
            uuid=first(*UUID_LABELS) or f"unidentified-{first(*_NODE_LABELS, 'instance')}-{index}",
            instance=first("GPU_I_ID"),
            namespace=first("exported_namespace", "namespace"),
            model=first("modelName") or "GPU",
        )


@dataclass(frozen=True)
class SeriesFilter:
    """Which series are wanted. One must match each of these that is given."""

    pods: tuple[str, ...] = ()
    namespace: str | None = None
    nodes: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()

    @classmethod
    def from_settings(cls, settings: Settings) -> "SeriesFilter":
        given = cls(settings.pods, settings.namespace, settings.node_names, settings.gpu_uuids)
        return given if given != cls() else cls((this_pod(),), this_namespace())

    def __str__(self) -> str:
        parts = {"pod": self.pods, "namespace": [self.namespace], "node": self.nodes, "UUID": self.uuids}
        return " and ".join(f"{kind} {' or '.join(map(repr, names))}" for kind, names in parts.items() if any(names))

    def matchers(self) -> list[str]:
        """One for each query: PromQL cannot join stored samples with `or`. `accepts` does the rest."""
        if self.pods:
            return [matches_any(label, self.pods) for label in ("pod", "exported_pod")]
        if self.uuids:
            return [matches_any(label, self.uuids) for label in UUID_LABELS]
        if self.namespace:
            return [matches_any(label, [self.namespace]) for label in ("namespace", "exported_namespace")]
        return [matches_any(label, self.nodes) for label in _NODE_LABELS]

    def accepts(self, labels: Mapping[str, str]) -> bool:
        place = GPUPlacement.from_labels(labels)
        return (
            (not self.pods or place.pod in self.pods)
            and self.namespace in (None, place.namespace)
            and (not self.nodes or any(labels.get(label) in self.nodes for label in _NODE_LABELS))
            and (not self.uuids or place.uuid in self.uuids)
        )
