"""The faults that are planted, one at a time, each with its right finding. The labels are model-labelled."""

from typing import NamedTuple

MARK = "# planted"  # ends the line that the finding should name


class Fault(NamedTuple):
    """`{s}` in its code stands for the seconds that it is to take in each step."""

    kinds: tuple[str, ...]
    set_up: str = ""
    in_step: str = ""
    mended: "Fault | None" = None  # with the advice followed, where that does not give the healthy script
    needs_loader: bool = False


_SAVE = "if planting.steps % 4 == 3:\n    torch.save(planting.STATE, planting.SlowFile(4 * {s}))  # planted"
_PREFETCH = """
import queue, threading
def _produce(into):
    while True:
        planting.time.sleep({s})  # planted
        into.put(1)
_ready = queue.Queue(2)
threading.Thread(target=_produce, args=(_ready,), daemon=True).start()
"""
_LOGGER = """
import logging
_log = logging.getLogger("train")
_log.propagate = False
_log.addHandler(logging.StreamHandler(planting.SlowFile({s})))
"""
_HEAP = "import gc\n_heap = planting.heap({s})"
_FREEZE = "if not planting.steps:\n    gc.freeze()"  # as advised: once the data and the model are built
FAULTS = {
    "slow dataset": Fault(("input_bound",), "planting.read_s = {s}", needs_loader=True),
    "python loop": Fault(("host_bound",), "_n = planting.turns({s})", "sum(i * i for i in range(_n))  # planted"),
    "checkpoint": Fault(("checkpoint_bound",), "", _SAVE),
    "slow log": Fault(("host_bound",), _LOGGER, "_log.warning('step')  # planted"),
    "collections": Fault(
        ("gc_pauses",), _HEAP, "gc.collect()  # planted", Fault((), _HEAP, _FREEZE + "\ngc.collect()")
    ),
    "pageable copy": Fault(
        ("copy_bound",),
        "_big = planting.tensor({s})",
        "_big.to('cuda')  # planted",
        Fault((), "_big = planting.tensor({s}).pin_memory()", "_big.to('cuda', non_blocking=True)"),
    ),
    "slow producer": Fault(("host_bound",), _PREFETCH, "_ready.get()"),
    "growing work": Fault(("slowing_down",), "", "torch.cuda._sleep(planting.cycles({s} * planting.progress()))"),
}
SLOWER = Fault((), "", "torch.cuda._sleep(planting.cycles({s}))")

AUTOCAST = Fault((), "planting.autocast()")
