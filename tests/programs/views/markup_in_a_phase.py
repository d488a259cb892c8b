"""Waits for the file `stop` in a phase whose name looks like markup."""

from scripted import wait_for_file

from itwin_profile import GPUMonitor, phase

with GPUMonitor(probing_interval=0.25), phase("[red]epoch"):
    wait_for_file("stop")
