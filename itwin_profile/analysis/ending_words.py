"""The sentences of each kind of ending: what happened, its figures, and what to try."""

from itwin_profile.analysis.lost_work import Checkpoint
from itwin_profile.analysis.memory import GPU_LEAK_ADVICE, HOST_LEAK_ADVICE, gpu_growth, host_growth, peak_host_MiB
from itwin_profile.analysis.stops import Stop
from itwin_profile.common.units import format_duration, format_number
from itwin_profile.recording import endings
from itwin_profile.recording.endings import Stillness
from itwin_profile.recording.lines import DATA_LOADING
from itwin_profile.timeline.calls import Call

NETWORK_ADVICE = "Check the network between the nodes, and whether a node failed. NCCL_DEBUG=WARN tells more."

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
_MIN_OTHERS_MIB = 2048  # A process's own CUDA context and NCCL's buffers lie outside torch's figures too.
_NOTED_SHARE = 0.1  # of the GPU's memory
_FULL_SHM_MIB = 64
_MIN_STEPLESS_S = 5.0
_STEPLESS_OVER_STEP = 5
_ADVICE = {
    endings.EXCEPTION: "Read the whole error in the job's stderr.",
    endings.HOST_OUT_OF_MEMORY: "Ask for more memory, or use fewer DataLoader workers.",
    endings.GPU_FAULT: "Run it again on another node, and report this GPU to the administrator.",
    endings.DISK_FULL: "Free some space or quota, keep fewer checkpoints, or write to another disk.",
    endings.TIME_LIMIT: "Ask for more time with --time, or save checkpoints and resume from the last.",
    endings.CANCELLED: "`sacct -j JOB -o State%30` tells who cancelled it.",
    endings.INTERRUPTED: "",
    endings.SIGNAL: "We cannot tell who sent it. The scheduler's log or `dmesg` may.",
    endings.UNKNOWN: "Its stderr, the scheduler's log or `dmesg` may tell why.",
}


def advice(kind: str) -> str:
    return _ADVICE.get(kind, "")


def explain(stop: Stop, kind: str, signal: str | None, ranks: list[Call]) -> tuple[str, str]:
    """What the process did, as the rest of a sentence with any further ones, and the advice."""
    figures, tip = "", advice(kind)
    if kind == endings.GPU_OUT_OF_MEMORY:
        figures, tip = _gpu_memory(stop)
    elif kind == endings.GPU_FAULT and stop.fault:
        figures = f"On the host {stop.call.stream.start.host}, {stop.fault}."
    elif kind == endings.DISK_FULL and _fact(stop.call, "shm_free_MiB", _FULL_SHM_MIB) < _FULL_SHM_MIB:
        figures = f"/dev/shm had {format_number(_fact(stop.call, 'shm_free_MiB'), 'MiB')} free."
        tip = f"If a DataLoader raised it, enlarge /dev/shm (docker run --shm-size), or use fewer workers. Else: {tip}"
    elif disk := stop.failure.get("full_disk"):
        figures = f"The disk at {disk} was full."
    elif signal in _CRASHES:
        tip = "Native code crashed. `python -X faulthandler` prints the exact stack."
    elif kind == endings.HOST_OUT_OF_MEMORY or signal == "SIGKILL" or stop.is_silent:
        figures, has_grown = _host_memory(stop.call, ranks)
        if has_grown:
            tip = HOST_LEAK_ADVICE if kind == endings.HOST_OUT_OF_MEMORY else f"{tip} {HOST_LEAK_ADVICE}"
    return f"{_event(stop, kind, signal)} {figures}".rstrip(), tip


def place(stop: Stop) -> str:
    location, source = stop.line
    return (f" at {location}" if location else "") + (f": `{source}`" if location and source else "")


def end_of_hang(first: Stop) -> str:
    if reason := first.death.get("scheduler_reason"):
        return "Then its time limit ended it." if reason == endings.TIME_LIMIT else "Then it was cancelled."
    if first.failure.get("is_timeout"):
        return "Then a collective timed out."
    return f"Then {first.signal} ended it." if first.signal else ""


def hang_advice(culprit: Stillness | None, has_peers: bool, has_left: bool) -> str:
    if has_left:
        return "Give every rank the same number of steps, as with drop_last or DDP's join()."
    if culprit and culprit.cause == DATA_LOADING:
        return "Look at what the dataset waits for there. DataLoader(timeout=...) turns such a hang into an error."
    if culprit and culprit.waits_for_ranks and has_peers:
        return f"Check that every rank makes the same collectives in the same order. {NETWORK_ADVICE}"
    if culprit and culprit.gpu == "spinning":
        return "A kernel never ended. CUDA_LAUNCH_BLOCKING=1 shows which line launched it."
    return "Look at what that line waits for, and give it a timeout."


def loss(gpu_hours: float, checkpoint: Checkpoint | None) -> str:
    if not gpu_hours:
        return ""
    lost = (
        format_number(gpu_hours, "GPU-hours") if gpu_hours >= 1 else f"{format_duration(3600 * gpu_hours)} of GPU time"
    )
    if checkpoint:
        return f"It lost {lost}, since its checkpoint of step {checkpoint.steps:,}."
    return f"We saw no checkpoint, so all {lost} may be lost."


def _event(stop: Stop, kind: str, signal: str | None) -> str:
    where = place(stop)
    if kind == endings.INTERRUPTED:
        return f"was interrupted{where}."
    if stop.failure and not stop.failure["location"]:
        return f"ended with {stop.failure['error']}."
    if stop.failure:
        return f"raised {stop.failure['error']}{where}."
    what = {
        endings.TIME_LIMIT: "was ended by Slurm at its time limit",
        endings.CANCELLED: "was cancelled in Slurm",
        endings.HOST_OUT_OF_MEMORY: "was killed by the kernel for lack of memory",
        endings.EXCEPTION: "raised an exception",
    }.get(kind, f"was ended by {signal}" if signal else "stopped, and left no word of why")
    seen = f" It was last seen{where}." if where else ""
    progress = stop.call.progress
    stepless_s = stop.call.duration_s - progress.at
    if progress.steps and stepless_s > max(_MIN_STEPLESS_S, progress.at / progress.steps * _STEPLESS_OVER_STEP):
        seen += f" It had made no step for {format_duration(stepless_s)}."
    return f"{what}.{seen}"


def _fact(call: Call, name: str, default: float = 0.0) -> float:
    value = (call.stream.last("memory") or {}).get(name)
    return default if value is None else float(value)


def _host_memory(call: Call, ranks: list[Call]) -> tuple[str, bool]:
    """The sentences, and whether it had grown steadily."""
    on_host = [other for other in ranks if other.stream.start.host == call.stream.start.host]
    held_MiB, limit_MiB = sum(peak_host_MiB([other]) or 0 for other in on_host), _fact(call, "host_limit_MiB")
    if not (held_MiB and limit_MiB):
        return "", False
    whose = f"The {len(on_host)} ranks of its node" if on_host[1:] else "With its workers it"
    text = f"{whose} held {format_number(held_MiB)} of {format_number(limit_MiB, 'MiB')} of host memory"
    growth = host_growth(call)
    if growth is None:
        return f"{text} at most, with no steady growth.", False
    return f"{text}; it had grown steadily {growth}.", True


def _gpu_memory(stop: Stop) -> tuple[str, str]:
    """The figures are those of torch's message, and of the recording where that has none."""
    call, told = stop.call, stop.failure.get("memory_MiB", {})
    capacity_MiB = told.get("capacity") or max(
        (gpu.device.get("memory_total_MiB") or 0 for gpu in call.gpus), default=0
    )
    allocated_MiB = told.get("allocated", _fact(call, "torch_allocated_MiB"))
    cached_MiB = told.get("cached", max(_fact(call, "torch_reserved_MiB") - allocated_MiB, 0))
    asked_MiB = told.get("asked", 0)
    outside_MiB = capacity_MiB - told["free"] - allocated_MiB - cached_MiB if "free" in told else 0.0

    sentences = [f"It asked for {format_number(asked_MiB, 'MiB')}."] if asked_MiB else []
    if allocated_MiB and capacity_MiB:
        sentences.append(
            f"Of the GPU's {format_number(capacity_MiB, 'MiB')}, "
            f"its tensors held {format_number(allocated_MiB, 'MiB')}, "
            f"and torch had reserved {format_number(allocated_MiB + cached_MiB, 'MiB')}."
        )
    has_others = outside_MiB > max(_MIN_OTHERS_MIB, _NOTED_SHARE * capacity_MiB)
    if has_others:
        sentences.append(f"Other processes, or other libraries, held {format_number(outside_MiB, 'MiB')}.")
    if asked_MiB > capacity_MiB > 0:
        sentences.append("That one request is larger than the GPU.")
        tip = "Check the shape of the tensor that this line makes."
    elif growth := gpu_growth(call):
        sentences.append(f"Its memory had grown {growth}.")
        tip = GPU_LEAK_ADVICE
    elif has_others and asked_MiB < outside_MiB:
        tip = "Give the job a GPU of its own. nvidia-smi lists the other processes."
    elif cached_MiB > max(asked_MiB, _NOTED_SHARE * capacity_MiB) and asked_MiB:
        sentences.append("There was room, but it was fragmented.")
        tip = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    else:
        sentences += ["We saw no growth: this was simply too much."] if asked_MiB else []
        tip = "Use a smaller batch with gradient accumulation, or activation checkpointing."
    return " ".join(sentences), tip
