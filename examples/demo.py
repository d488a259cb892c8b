"""`make demo`: trains configs/demo.yaml, on a simulated GPU if there is no real one, and writes the report."""

import subprocess
import sys

import torch


def run(*words):
    if exit_code := subprocess.call([sys.executable, "-m", "itwin_profile", *words]):
        sys.exit(exit_code)


backend = []
if not torch.cuda.is_available():
    print("This machine has no GPU that torch can use. The demo trains on the CPU, and measures a SIMULATED GPU.")
    backend = ["backend=demo"]
print("Training takes about half a minute.", flush=True)
run("train", "configs/demo.yaml", *backend, *sys.argv[1:])
if "measure_gpu_data=false" not in sys.argv:
    print("Open this report in a browser: ", end="", flush=True)
    run("report", "--output", "demo-report.html")
