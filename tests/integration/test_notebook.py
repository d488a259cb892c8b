"""`%%gpu_profile` on a real kernel."""

import json
import re

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.lab import ROOT

SLOW = """%%gpu_profile slow start_timeout=60

for _ in range(4):
    board.work(0.2)
    time.sleep(1)  # <b>
"<b>" * 2
"""


@pytest.fixture
def run(lab):
    """Runs a cell, and returns its reply and its outputs. It interrupts a cell that asks for that."""
    lab.gpus()
    env = {**lab.env, "IPYTHONDIR": str(lab.folder / "ipython")}
    manager, client = start_new_kernel(startup_timeout=120, env=env, cwd=str(lab.folder))

    def run(code):
        outputs = []

        def note(message):
            outputs.append({**message["content"], **message["content"].get("data", {})})
            if "interrupt me" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, timeout=200, stop_on_error=False)["content"]
        return reply, lambda kind: [each[kind] for each in outputs if kind in each]

    run.kernel = psutil.Process(manager.provisioner.pid)
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_cell_is_measured_shown_interrupted_and_run_again(run):
    run("%load_ext itwin_profile\nimport time, simgpu\nboard = simgpu.boards()[0]")
    reply, outputs = run(SLOW)
    ((table,), (picture,)) = outputs("text/html"), outputs("image/png")
    assert (reply["status"], outputs("text/plain")[-1], len(picture) > 10_000) == ("ok", "'<b><b>'", True)
    assert "Cell In[2]:5: `time.sleep(1)`" in table and "<table" in table
    assert len(run("print(slow)")[1]("text")[0].splitlines()) <= 5

    reply, outputs = run("%%gpu_profile\nprint('interrupt me', flush=True)\ntime.sleep(100)")
    assert (reply["ename"], "The job was interrupted" in outputs("text/html")[0]) == ("KeyboardInterrupt", True)
    assert run.kernel.children() == []
    assert "Cell In[5]:5" in run(SLOW)[1]("text/html")[0]
    assert run.kernel.children() == []
    assert "Cell In[6]:6" in run(SLOW.replace("60\n", "60\n%%time\n"))[1]("text/html")[0]
    reply, outputs = run("%%gpu_profile probing_intervall=1\npass")
    assert (reply["ename"], "probing_interval" in reply["evalue"]) == ("UsageError", True)


def test_the_example(run):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    results = [run("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    assert {reply["status"] for reply, _ in results} == {"ok"}
    assert re.search(r"SIMULATED.*waits for data.*Cell In\[2\]:6", results[2][1]("text/html")[0])
    assert float(results[-1][1]("text")[0].split()[0]) > 1.1
