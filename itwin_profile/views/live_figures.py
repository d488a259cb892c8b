"""Each GPU's utilisation, power and memory against the clock."""

import time
import zlib
from typing import Any

import numpy as np

from itwin_profile.analysis.followed import FollowedStream
from itwin_profile.analysis.live import gpu_label, longest_pause_s, reading_times, readings_of
from itwin_profile.common.arithmetic import grouped
from itwin_profile.timeline.traces import Array, recorded_devices
from itwin_profile.views.figures import go, line_style, short_label, styled

MAX_LINES = 16
# column: (title, factor)
_PANELS = {
    "utilization_percent": ("Busy, %", 1.0),
    "power_W": ("Power, W", 1.0),
    "memory_used_MiB": ("Memory, GiB", 1 / 1024),
}
_DOMAINS = ([0.66, 1.0], [0.27, 0.61], [0.0, 0.22])


def gpu_lines(streams: list[FollowedStream], only_recent: bool) -> Any:
    """A line breaks where readings are missing. Times are in this machine's zone."""
    end = max(stream.stream.start.unix_time + stream.duration_s for stream in streams)
    pieces = []
    for followed in sorted(streams, key=lambda stream: stream.stream.global_rank):
        rows = followed.rows if only_recent else followed.even_rows()
        if only_recent:
            rows = rows[followed.stream.start.unix_time + rows["elapsed_s"] > end - followed.recent_s]
        for number, device in recorded_devices(followed.stream, rows).items():
            readings = readings_of(rows, number)
            pause_s = longest_pause_s(followed, device) + (0.0 if only_recent else followed.cell_s)
            times = reading_times(followed, device, readings)
            pieces.append((device["uuid"], gpu_label(followed, device), times, readings, pause_s))
    lines = []
    for position, own in enumerate(list(grouped(pieces, lambda piece: piece[0]).values())[:MAX_LINES]):
        times, readings = (np.concatenate([piece[part] for piece in own]) for part in (2, 3))
        order = np.argsort(times, kind="stable")
        lines += _lines(own[0][0], own[0][1], position, times[order], readings[order], own[0][4])
    axes = {
        f"yaxis{row}": {"title": {"text": title}, "domain": domain, "rangemode": "tozero", "anchor": "x"}
        for row, ((title, _), domain) in enumerate(zip(_PANELS.values(), _DOMAINS, strict=True), 1)
    }
    axes["yaxis1"]["range"] = [0, 105]
    layout = {**axes, "xaxis": {"type": "date", "anchor": "y3"}, "showlegend": True}
    return styled(go.Figure(lines, layout), 500)


def _lines(
    uuid: str, name: str, position: int, unix_times: Array, readings: Array, pause_s: float
) -> list[dict[str, Any]]:
    uid = f"{zlib.crc32(uuid.encode(errors='replace')):x}"  # by which Plotly knows a line that the reader has hidden
    breaks = np.flatnonzero(np.diff(unix_times) > pause_s) + 1
    local_ms = 1e3 * (np.insert(unix_times, breaks, unix_times[breaks]) + time.localtime().tm_gmtoff)
    return [
        {
            "type": "scatter",
            "x": local_ms,
            "y": np.insert(readings[column] * factor, breaks, np.nan),
            "yaxis": f"y{row}",
            "name": short_label(name),
            "legendgroup": uid,
            "uid": f"gpu-{uid}-{row}",
            "hovertemplate": f"{title}: %{{y:,.3~r}}<br>%{{x|%H:%M:%S}}",
            "showlegend": row == 1,
            "mode": "lines+markers" if len(readings) < 20 else "lines",
            "line": line_style(position),
        }
        for row, (column, (title, factor)) in enumerate(_PANELS.items(), 1)
    ]
