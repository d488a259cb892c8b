"""The dashboard in headless Chromium, while a model trains on simulated GPUs."""

import re
import signal
import socket
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest
import requests

from itwin_profile.views.dashboard import JobCatalog
from tests.support.cuda import torchrun
from tests.support.lab import PROGRAMS
from tests.support.programs import free_port
from tests.support.prometheus import GPU, Exporter, Gateway, PrometheusServer
from tests.support.recordings import write_call
from tests.support.waiting import wait_until

ODD_PHASE = "<img src=x> **epoch** :smile:"
TRAIN = "views/trains_until_stopped.py"
POINTS = """() => Object.fromEntries((lines._fullData ?? [])
    .map(line => [`${line.name} ${line.yaxis}`, line.y.length]))"""
HELD = "[lines._fullLayout.xaxis.range, lines.data[0].visible, gpus.scrollTop, scrollY]"


def open_dashboard(lab, page, *arguments):
    port = free_port()
    dashboard = lab.spawn(sys.executable, "-m", "itwin_profile", "dashboard", "--port", port, *arguments)

    def listening():
        assert dashboard.popen.poll() is None, dashboard.stderr
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return [
                each.laddr.ip for each in psutil.Process(dashboard.pid).net_connections() if each.status == "LISTEN"
            ]

    assert wait_until(listening, "the dashboard") == ["127.0.0.1"]
    dashboard.requests = []
    page.on("request", lambda request: dashboard.requests.append(request.url))
    page.goto(wait_until(lambda: re.search(r"Dashboard: (\S+)\n", dashboard.stdout), "the address")[1])
    return dashboard


def wait_for_state(page, state, detail=""):
    page.locator("p", has=page.locator(".state", has_text=state), has_text=detail).wait_for()


def wait_for_lines_to_grow(page, names):
    wanted = {f"{name} {axis}" for name in names for axis in ("y", "y2", "y3")}
    before = wait_until(lambda: (points := page.evaluate(POINTS)).keys() == wanted and points, f"lines for {names}")
    wait_until(lambda: all(page.evaluate(POINTS).get(line, 0) >= count + 3 for line, count in before.items()), "growth")


def end(dashboard):
    dashboard.popen.terminate()
    assert "Traceback" not in dashboard.finish().stderr
    assert [url for url in dashboard.requests if not url.removeprefix("blob:").startswith("http://127.0.0.1:")] == []


def wait_for_refreshes(page, count=2):
    for _ in range(count):
        page.wait_for_event("requestfinished", lambda request: "/frame" in request.url)


def test_from_a_recording(lab, page):
    lab.gpus(2, watts=[200, 300])
    dashboard = open_dashboard(lab, page)
    wait_for_state(page, "Waiting")
    ranks = lab.start_ranks(TRAIN, 2, ODD_PHASE, ITWIN_PROFILE_JOB_ID="first")
    wait_for_lines_to_grow(page, ["rank 0, GPU 0", "rank 1, GPU 1"])
    wait_for_state(page, "Live")
    page.locator(".figures b", has_text=ODD_PHASE).wait_for()
    page.locator("#findings .finding").wait_for()
    assert page.locator("img").count() == 0

    page.locator("#lines .legendtoggle").first.click()
    page.wait_for_function("lines.data[0].visible === 'legendonly'")
    box = page.locator("#lines .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 100, steps=5)
    page.mouse.up()
    page.wait_for_function("lines.layout.xaxis.autorange === false")
    page.add_style_tag(content="#gpus { max-height: 50px }")
    page.evaluate("gpus.scrollTop = 30; scrollTo(0, 120)")
    held = page.evaluate(HELD)
    before = page.evaluate("shown.lines")
    page.wait_for_function("before => shown.lines !== before", arg=before)
    wait_for_refreshes(page)
    assert (page.evaluate(HELD), held[1:]) == (held, ["legendonly", 30, 120])

    page.evaluate("getSelection().selectAllChildren(document.querySelector('.figures b'))")
    selected = page.evaluate("getSelection().toString()")
    wait_for_refreshes(page, 3)
    assert page.evaluate("getSelection().toString()") == selected != ""
    page.evaluate("getSelection().empty()")
    dashboard.popen.send_signal(signal.SIGSTOP)
    wait_for_state(page, "Disconnected")
    dashboard.popen.send_signal(signal.SIGCONT)
    wait_for_state(page, "Live")

    ranks[1].popen.kill()
    wait_for_state(page, "Rank stopped", re.compile(r"Rank 1 on .* stopped at \d\d:\d\d:\d\d"))
    page.locator("#gpus tr", has_text="rank 1").filter(has_text="its rank has stopped").wait_for()
    (lab.folder / "stop").touch()
    ranks[0].finish()
    page.locator(".banner", has_text="The job was killed").wait_for()

    lab.run_program("views/second_job.py")
    page.locator("h1", has_text="second").wait_for()
    page.locator(".banner", has_text="SIMULATED").wait_for()
    wait_for_state(page, "Finished")
    page.get_by_role("combobox").select_option("first")
    page.locator("h1", has_text="first").wait_for()
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    wait_for_state(page, "Stopped")
    page.locator(".banner", has_text="rank 1 was ended by SIGKILL").wait_for()
    assert (page.url.endswith("job=first"), page.locator("h1").inner_text()) == (True, "first")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    home = page.url.partition("?")[0]
    assert {requests.get(home + path, timeout=30).status_code for path in ("", "frame", "?token=wrong")} == {403}
    end(dashboard)
    wait_for_state(page, "Disconnected")


def test_a_zoom_keeps_its_points_when_they_leave_the_newest_part(lab, page):
    write_call(lab.savedir / "job", seconds=2000, start=time.time() - 2000, outcome=None)
    dashboard = open_dashboard(lab, page)
    page.wait_for_function("oldestRecentMs > 0")
    first_ms = page.evaluate("oldestRecentMs")
    page.evaluate("range => { Plotly.relayout(lines, {'xaxis.range': range}) }", [first_ms, first_ms + 60e3])
    page.wait_for_function("ms => lines._fullData[0].x[0] < ms - 1000e3", arg=first_ms)
    assert page.evaluate(
        "lines._fullLayout.xaxis.range.map(each => lines._fullLayout.xaxis.r2l(each))"
    ) == pytest.approx([first_ms, first_ms + 60e3], abs=1)
    end(dashboard)


@pytest.mark.long
def test_a_job_under_torchrun_is_waited_for_and_then_live(lab):
    lab.gpus(2, watts=[200, 300])
    words = ["--", sys.executable, *torchrun(2), PROGRAMS / TRAIN, "epoch"]
    job, catalog, states = lab.spawn("itwin-profile", "run", "--offline", *words), JobCatalog(lab.savedir), []

    def is_training():
        states.append(catalog.frame(None, only_recent=True)["markup"]["state"])
        return lab.recorded_s() > 8 and "Live" in states[-1]

    wait_until(is_training, "training")
    (lab.folder / "stop").touch()
    job.finish()
    assert [state for state in states if "No GPU is measured" in state or "Source down" in state] == []


def test_from_prometheus(lab, page):
    gpus = [GPU(f"GPU-{pod}", pod, swing_W=50) for pod in "abc"]
    with closing(Exporter()) as exporter:
        prometheus = PrometheusServer(lab.folder).scrape([exporter.port]).start()
        try:
            with closing(Gateway(prometheus.url)) as gateway:
                lab.env["TMPDIR"] = str(lab.folder)
                dashboard = open_dashboard(lab, page, "--prometheus-url", gateway.url, "--pod", "a", "--pod", "b")
                lab.env.update(ITWIN_PROFILE_BACKEND="dcgm", ITWIN_PROFILE_PROMETHEUS_URL=prometheus.url)
                training = lab.start_program(TRAIN, ODD_PHASE, POD_NAME="b")
                wait_for_state(page, "Waiting", "no dcgm-exporter series for pod 'a' or 'b'")
                training.wait_to_be_told("started")
                exporter.gpus = gpus
                wait_for_lines_to_grow(page, ["a, GPU 0", "b, GPU 0"])
                gateway.fault = (502, {}, b"<html>Bad Gateway</html>")
                wait_for_state(page, "Source down", "HTTP 502")
                gateway.fault = None
                wait_for_state(page, "Live")
                exporter.gpus = gpus[1:]
                wait_for_state(page, "Stale", "No new reading from a, GPU 0")
                (lab.folder / "stop").touch()
                training.finish()
                end(dashboard)
        finally:
            prometheus.stop()
    assert not list(lab.folder.glob("itwin-profile-*/*/rank-*"))
    assert [gpu.uuid for gpu in lab.summary().gpus] == ["GPU-b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--pod", "a"], "prometheus_url is not set"), (["job", "--pod", "a"], "not both"), ([__file__], "not a folder")],
)
def test_wrong_use(lab, arguments, message):
    assert message in lab.cli("dashboard", *arguments, exit_code=2).stderr


def test_a_port_that_is_taken(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "give another --port" in lab.cli("dashboard", "--port", taken.getsockname()[1], exit_code=1).stderr
