"""The commands that read recordings: report, compare, list and export."""

import csv
import json
import re
import shlex
import sys

import numpy as np
import pytest

from tests.support.lab import line_of
from tests.support.recordings import EPOCH_START, write_call

HOSTILE = "</script><img src=x onerror='window.hacked=1'>[red]\x1b[2J"
FORMULA = '=HYPERLINK("x"),a\nb'


def with_phase(name, seconds=20):
    site = {"site": ["host", name, f"{name}.py:1", ""], "totals": {"seconds": seconds, "idle_s": seconds / 2}}
    phases = [{"path": [name], "count": 1, "seconds": seconds, "usage": {}}]
    return {
        "profile": {"phases": phases, "sites": [site], "sources": {f"{name}.py:1": f"`{name}`"}},
        "extra_events": [{"event": "phase", "number": 0, "path": name}],
    }


def open_offline(page, path):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.context.set_offline(True)
    page.goto(path.as_uri())
    page.wait_for_function(
        "[...document.querySelectorAll('.plotly-graph-div')].every(plot => plot.querySelector('svg'))"
    )
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]
    assert not errors


@pytest.mark.parametrize("ranks", [1, 64])
def test_the_report_renders_offline_and_names_stay_text(lab, page, ranks):
    for rank in range(ranks):
        write_call(lab.savedir / "job", rank, ranks, seconds=600, utilization=50, **with_phase(HOSTILE, 600))
    lab.cli("report", "-o", "out/report.html", "--carbon-intensity", 100)
    open_offline(page, lab.folder / "out/report.html")
    assert page.locator("h1").inner_text() == "GPU idle 50% of the run"
    assert page.locator(".js-plotly-plot").count() == (1 if ranks == 1 else 2)
    assert page.locator("path.js-line").count() == 2
    assert page.locator(".annotation-text", has_text="phase </script>").count() == 1
    assert "<img src=x" in page.locator(".finding pre").first.inner_text()
    assert "g CO2e" in page.locator(".figures").inner_text()
    assert (page.evaluate("window.hacked"), page.locator("main img").count()) == (None, 0)


OVERLAPS = """() => {
    const boxes = [...document.querySelectorAll('.annotation-text')].map(each => each.getBoundingClientRect());
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return boxes.filter((box, index) => box.right > innerWidth || boxes.slice(0, index).some(each => meet(box, each)));
}"""


def test_the_pages_fit_a_phone_and_follow_the_theme_but_print_on_white(lab, page):
    names = ["x" * 100, *(f"part {number}" for number in range(9))]
    phases = [{"event": "phase", "number": number, "path": name} for number, name in enumerate(names)]
    profile = {"phases": [{"path": [name], "count": 1, "seconds": 2, "usage": {}} for name in names]}
    write_call(lab.savedir / ("job" * 30), utilization=99, extra_events=phases, profile=profile)
    failure = {"event": "failure", "error": "KeyError", "location": "a.py:1", "source": "a = b <i> c"}
    write_call(lab.folder / "failed", utilization=99, outcome="raised", extra_events=[failure])
    lab.cli("report", "-o", "healthy.html")
    lab.cli("report", "failed", "-o", "failed.html")
    lab.cli("compare", lab.savedir / ("job" * 30), "failed", "-o", "compare.html")
    page.set_viewport_size({"width": 390, "height": 800})
    for name, is_healthy, strips in (("healthy", True, 10), ("failed", False, 0), ("compare", False, 0)):
        page.emulate_media(media="screen", color_scheme="dark")
        open_offline(page, lab.folder / f"{name}.html")
        assert (page.locator(".healthy").count(), page.locator(".severe").count()) == (is_healthy, not is_healthy)
        assert page.locator(".severe code").all_inner_texts() == ["a = b <i> c"] * (not is_healthy)
        assert page.locator(".annotation-text", has_text="phase").count() == strips
        assert (page.evaluate("document.documentElement.scrollWidth"), page.evaluate(OVERLAPS)) == (390, [])
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != "rgb(255, 255, 255)"
        page.emulate_media(media="print")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"


def test_the_closing_lines_and_the_summary_fit_80_columns_of_ascii(lab):
    lab.gpus()
    plain = {"COLUMNS": 80, "LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    script = lab.copy_program("views/fails_late.py", "fails_late.py")
    on_a_terminal = "import pty, sys; pty.spawn(['sh', '-c', 'stty cols 80; exec \"$@\"', 'sh', *sys.argv[1:]])"
    said = lab.spawn(sys.executable, "-c", on_a_terminal, sys.executable, script, **plain).finish().stdout
    ours = [line for line in said.splitlines() if line.startswith("itwin-profile: ") and "recorded in" not in line]
    *sentences, command = (line.removeprefix("itwin-profile: ") for line in ours)
    text = " ".join(" ".join(sentences).split())
    assert f'raised ValueError at {line_of("views/fails_late.py", "# FAILS")}: `raise ValueError("...")`' in text
    assert all(part in text for part in ("GPU idle", "(host_bound)", "Try: "))
    assert len(re.findall(r"J of GPU energy|The job took", said)) == 1
    summary = lab.spawn(*shlex.split(command.removeprefix("Details: ")), **plain).finish().stdout
    assert "The job failed" in summary and "d?but" in summary and summary.isascii()
    assert max(map(len, [*summary.splitlines(), *ours[:-1]])) <= 80


def test_every_view_of_a_job_with_no_gpu(lab, page):
    lab.run_program("views/one_epoch.py")
    lab.cli("report", "-o", "report.html")
    open_offline(page, lab.folder / "report.html")
    assert page.locator("h1").inner_text() == "No GPU was measured"
    assert page.locator("path.js-line").count() == 2
    assert "n/a" in lab.cli("compare", lab.savedir, lab.savedir, "-o", "compare.html").stdout
    assert "n/a" in lab.cli("list").stdout
    assert "No GPU was measured" in lab.cli("summary", "--watch").stdout
    lab.cli("export", "-o", "job.csv")
    assert "cpu_utilization_percent" in (lab.folder / "job.csv").read_text()


def test_the_mean_utilisation_is_not_that_of_a_moment_after_the_warm_up(lab):
    lab.gpus()
    result = lab.run_program("views/busy_during_warm_up.py")
    percent = lab.summary().gpu_utilization_percent
    assert percent > 70
    assert f"{percent:.0f}% utilisation" in result.stderr


def test_the_terminal_shows_names_as_text(lab):
    write_call(lab.savedir / "job", utilization=50, **with_phase(HOSTILE))
    text = lab.cli("summary").stdout
    assert "[red]" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("candidate", "gate", "complaint"),
    [
        ({"power_W": 310}, ["--max-energy-increase", 5, "--min-utilization", 80], None),
        ({"power_W": 320}, ["--max-energy-increase", 5], "6.7% more energy"),
        ({"utilization": 70}, ["--min-utilization", 80], "utilisation of 70.0%"),
        ({"utilization": np.nan}, ["--min-utilization", 80], "cannot judge"),
        ({"power_W": np.nan}, ["--max-energy-increase", 5], "cannot judge"),
        ({"outcome": None, "seconds": 10}, ["--max-energy-increase", 5], "incomplete"),
        ({"outcome": "raised", "seconds": 10}, ["--max-energy-increase", 5], "failed"),
        ({"world_size": 2}, ["--max-energy-increase", 5], "incomplete"),
        ({"simulated": True}, ["--max-energy-increase", 5], "simulated"),
    ],
)
def test_compare_as_a_gate(lab, candidate, gate, complaint):
    write_call(lab.folder / "before")
    write_call(lab.folder / "after", **candidate)
    result = lab.cli("compare", "before", "after", *gate, exit_code=int(bool(complaint)))
    assert complaint in result.stderr if complaint else "(+3.3%)" in result.stdout


def test_compare_shows_scaling_by_strategy(lab, page):
    jobs = {
        "one": (1, 80, "non-distributed"),
        "ddp-2": (2, 40, "ddp"),
        "ddp-4": (4, 25, "ddp"),
        "fsdp-4": (4, 40, "fsdp"),
    }
    for name, (size, seconds, strategy) in jobs.items():
        for rank in range(size):
            per_step = 8000 // size // seconds  # Each has a step a second, after 30 s of start-up.
            marks = [[30 + step, step, step * per_step, 0, 0] for step in (1, 2, 3, seconds)]
            record = {"step_bins": {}, "first": marks[:3], "marks": marks[3:]}
            profile = {"steps": seconds, "samples": seconds * per_step, "step_record": record}
            write_call(lab.folder / name, rank, size, 30 + seconds, strategy=strategy, profile=profile)
    rows = json.loads(lab.cli("compare", *jobs, "--json", "-o", "compare.html").stdout)["jobs"]
    assert [(row["speedup"], row["efficiency_percent"]) for row in rows] == [(1, 100), (2, 100), (3.2, 80), (2, 50)]
    open_offline(page, lab.folder / "compare.html")
    assert page.locator(".legendtext").all_text_contents() == ["non-distributed", "ddp", "fsdp"]


def test_compare_gives_no_efficiency_without_a_count_of_the_work(lab):
    write_call(lab.folder / "one")
    for rank in range(4):
        write_call(lab.folder / "four", rank, 4)
    rows = json.loads(lab.cli("compare", "one", "four", "--json").stdout)["jobs"]
    assert [row["efficiency_percent"] for row in rows] == [None, None]


def test_half_the_work_does_not_pass_the_energy_gate_by_its_total(lab):
    write_call(lab.folder / "before", profile={"steps": 100, "tokens": 2000})
    write_call(lab.folder / "after", seconds=15, profile={"steps": 50, "tokens": 1000})
    assert "cannot judge" in lab.cli("compare", "before", "after", "--max-energy-increase", 5, exit_code=1).stderr


def test_list_totals_a_sweep_without_its_simulated_jobs(lab):
    write_call(lab.savedir / "a", seconds=3600, power_W=500, utilization=90)
    write_call(lab.savedir / "b", seconds=1800, power_W=200, utilization=30, start=EPOCH_START + 1, gpu=1)
    write_call(lab.savedir / "c", simulated=True, start=EPOCH_START + 2)
    (total,) = (line.split() for line in lab.cli("list").stdout.splitlines() if line.startswith("Total"))
    assert total[:4] == ["Total", "1.5", "70%", "0.6"]
    assert [job["job_id"] for job in json.loads(lab.cli("list", "--json").stdout)["jobs"]] == ["a", "b", "c"]


def test_export_is_one_tidy_table_in_which_text_stays_text(lab):
    import pyarrow.parquet

    for rank in range(2):
        write_call(lab.savedir / "job", rank, 2, seconds=3, utilization=50, **with_phase(FORMULA, 3))
    lab.cli("export")
    lab.cli("export", "-o", "job.parquet")
    with (lab.folder / "job.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    table = pyarrow.parquet.read_table(lab.folder / "job.parquet").to_pylist()
    assert [(row["rank"], row["gpu_energy_J"]) for row in rows] == [
        (rank, joules) for rank in "01" for joules in ("300", "600", "900")
    ]
    assert (rows[0]["phase"], rows[0]["gpu_temperature_C"]) == (f"'{FORMULA}", "")
    assert (table[0]["phase"], table[0]["gpu_temperature_C"], len(table)) == (FORMULA, None, 6)
    assert "--format" in lab.cli("export", "-o", "job.xlsx", exit_code=2).stderr


@pytest.mark.parametrize("command", ["summary", "report", "export", "sync", "list"])
def test_a_folder_with_no_recording_gets_a_message(lab, command):
    stderr = lab.cli(command, ".", exit_code=1).stderr
    assert "there is no recording" in stderr
    assert "Traceback" not in stderr
