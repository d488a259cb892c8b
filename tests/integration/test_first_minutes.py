"""The demo, `ui` and the tutorial, on a machine with no GPU."""

import re
import shlex
import shutil
import signal
import sys

import requests

from itwin_profile.cli.ui import _tracker
from tests.support.docs import PAGES
from tests.support.lab import ROOT
from tests.support.recordings import write_call
from tests.support.waiting import wait_until

PATIENT = {"ITWIN_PROFILE_START_TIMEOUT": 60, "ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150}


def test_the_demo_has_a_finding_and_the_command_that_it_prints_opens_its_charts(lab, page):
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, lab.folder / folder)
    demo = lab.spawn(sys.executable, "examples/demo.py", "epochs=3", "model.width=512", **PATIENT).finish()
    assert "no GPU" in demo.stdout
    assert all(part in demo.stderr for part in ("The GPU is SIMULATED", "(input_bound)", "slow_digits.py:"))
    assert "The GPU waits for data" in (lab.folder / "demo-report.html").read_text()
    assert "Charts: itwin-profile ui itwin-profile/" in demo.stderr

    ui = lab.spawn("itwin-profile", "ui")
    wait_until(lambda: "Report:" in ui.stdout or ui.popen.poll() is not None, "MLflow")
    page.goto(re.search(r"Charts: (http://127\.0\.0\.1:\S+)", ui.stdout)[1])
    page.get_by_placeholder("Search metric charts").fill("^gpu_power_W")
    page.locator("path.js-line").first.wait_for(state="attached")
    search = f"{page.url.partition('?')[0]}api/2.0/mlflow/experiments/search?max_results=1"
    assert (requests.get(search, timeout=30).status_code, page.request.get(search).status) == (403, 200)
    ui.popen.send_signal(signal.SIGINT)
    assert "Traceback" not in ui.finish().stderr
    wait_until(lambda: not lab.processes(), "the end of MLflow's workers")


def test_ui_says_what_to_do_where_there_is_nothing_to_open(lab):
    assert "there is no MLflow store here" in lab.cli("ui", exit_code=1).stderr
    write_call(lab.savedir / "job")
    assert "was only recorded" in lab.cli("ui", exit_code=1).stderr
    assert "no MLflow store at" in lab.cli("ui", "--tracking-uri", "sqlite:///typo.db", exit_code=1).stderr
    assert not list(lab.folder.rglob("*.db"))


def test_ui_finds_a_store_that_moved_with_its_project(lab):
    tracker = {"event": "tracker", "experiment_name": "x", "first_rank": 0, "owns_runs": True}
    write_call(lab.savedir / "job", extra_events=[{**tracker, "tracking_uri": "sqlite:////before/mlflow.db"}])
    assert "If it has moved, give --tracking-uri" in lab.cli("ui", exit_code=1).stderr
    (store := lab.folder / "mlflow.db").touch()
    assert _tracker(None, lab.recording()) == f"sqlite:///{store}"


def test_the_tutorial(lab):
    text = PAGES[ROOT / "docs/tutorial.md"]
    script = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1].replace("9600", "3200")
    old, new = re.search(r"```diff\n-(.*)\n\+(.*)\n", text).groups()
    before, after, proof = (
        shlex.split(each) for each in re.findall(r"^itwin-profile ((?:run|compare) .*)", text, re.M)
    )
    lab.env.update(ITWIN_PROFILE_BACKEND="demo", ITWIN_PROFILE_OFFLINE="true")
    lab.write("train.py", script)
    assert "at train.py:19 `num_workers=" in lab.cli(*before).stderr
    lab.write("train.py", script.replace(old, new))
    lab.cli(*after)
    assert float(re.search(r"after is ([\d.]+) times as fast", lab.cli(*proof).stdout)[1]) > 1.2
