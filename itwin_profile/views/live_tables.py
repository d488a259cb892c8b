"""A running job as rows of plain text, for the dashboard and the terminal alike."""

from itwin_profile.analysis.live import JobStatus, LiveGPU
from itwin_profile.analysis.results import Summary
from itwin_profile.common.units import UNKNOWN, format_duration, format_energy, format_number, format_percent
from itwin_profile.views import tables


def headline(status: JobStatus, summary: Summary) -> list[tuple[str, str]]:
    if status.has_ended:
        return tables.totals(summary)[:5]
    return [
        ("Energy so far", tables.job_energy(summary)),
        ("Power now", format_number(status.power_W, "W")),
        ("Utilisation now", format_percent(status.utilization_percent)),
        ("Duration", format_duration(summary.duration_s)),
        ("Phase", status.phase or UNKNOWN),
    ]


def gpu_table(status: JobStatus, summary: Summary) -> tables.Table:
    if status.has_ended:
        return tables.gpu_table(summary)
    totals = {gpu.uuid: gpu for gpu in summary.gpus}
    rows = [
        [
            gpu.label,
            gpu.name,
            format_percent(gpu.utilization_percent),
            format_number(gpu.power_W, "W"),
            format_number(gpu.memory_used_MiB, "MiB"),
            format_energy(totals[gpu.uuid].energy_J),
            format_percent(100 * totals[gpu.uuid].coverage),
            _last_read(gpu),
        ]
        for gpu in status.gpus
    ]
    return tables.Table("GPUs", ["GPU", "Model", "Busy", "Power", "Memory", "Energy", "Coverage", "Read"], rows)


def _last_read(gpu: LiveGPU) -> str:
    if gpu.has_stopped:
        return "its rank has stopped"
    if gpu.age_s is None:
        return "not yet"
    age = f"{gpu.age_s:.0f} s ago"
    return f"{age} (stale)" if gpu.is_stale else age
