"""Asks for current readings in a tight loop."""

from itwin_profile import get_gpu_stats, take_snapshots

for _ in range(40):
    get_gpu_stats(start_timeout=60)
    take_snapshots(start_timeout=60)
