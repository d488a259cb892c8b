"""How many collectives this rank has enqueued and completed in each process group, from torch's flight recorder."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import process_group
from itwin_profile.recording.endings import Collectives


def read_collectives() -> Collectives | None:
    """None where torch does not tell. The calls are private, and differ from release to release."""
    if process_group() is None:
        return None
    c10d, counts = sys.modules["torch._C._distributed_c10d"], {}
    with suppress_and_log("Gloo has no flight recorder"):
        counts.update(count_collectives(json.loads(c10d._dump_fr_trace_json()), {}))
    with suppress_and_log("NCCL has no flight recorder"):
        if names := _nccl_group_names():
            # With its collectives, the dump would query CUDA events from this thread.
            dump = json.loads(c10d._dump_nccl_trace_json(includeCollectives=False))
            counts.update({f"nccl {name}": own for name, own in count_collectives(dump, names).items()})
    return counts or None


def count_collectives(dump: Mapping[str, Any], names: Mapping[str, str]) -> Collectives:
    """A dump numbers the groups as its own process made them. `names` adds to the names that its entries give."""
    names = {**names, **{str(entry["pg_id"]): entry["process_group"][0] for entry in dump.get("entries", ())}}
    return {
        names.get(number, f"own {number}"): [
            max(int(status["last_enqueued_collective"]), 0),
            max(int(status["last_completed_collective"]), 0),
        ]
        for number, status in dump.get("pg_status", {}).items()
    }


def _nccl_group_names() -> dict[str, str]:
    torch = sys.modules["torch"]
    groups = torch.distributed.distributed_c10d._world.pg_names.items()
    return {
        str(group._get_backend(torch.device("cuda")).uid): name
        for group, name in list(groups)
        if "nccl" in torch.distributed.get_backend(group)
    }
