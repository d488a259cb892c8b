"""From one job to many: `list`, `compare --markdown`, `model-card`, and their pages in a real browser."""

import csv
import json
import shutil

import pytest

from tests.support.fake_clock import FORWARD, LOADING, Job, Run
from tests.support.recordings import EPOCH_START, write_call
from tests.support.team import FIRST_MS, USERS, Team
from tests.support.trackers import MLflowServer
from tests.unit.test_endings import BLOCKED, trained

NAME = "a|b <b>x @ana #1 [c](d)"


def listed(lab, *arguments):
    return json.loads(lab.cli("list", "--json", *arguments).stdout)


def check_at_both_widths(page, path, *texts):
    """The texts are on the first screen, nothing is wider than it, and no name has run as a script."""
    for width, height in ((1280, 900), (390, 844)):
        page.set_viewport_size({"width": width, "height": height})
        page.goto(path.as_uri())
        for text in texts:
            assert page.get_by_text(text).first.bounding_box()["y"] < height
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("window.hacked") is None


@pytest.mark.parametrize("jobs", [700, pytest.param(2000, marks=pytest.mark.long)])
def test_a_servers_jobs_count_once_each(lab, empty_store, page, jobs):
    store = shutil.copy(empty_store, lab.folder / "team.db")
    team, server = Team(store, jobs), MLflowServer(store).start()
    tracker = ("--tracking-uri", server.uri)
    try:
        result = listed(lab, *tracker, "--by", "user")
        since = str(FIRST_MS // 1000 + 1200 * (jobs - 100))
        part = listed(lab, *tracker, "--since", since, "--experiment-name", "experiment 1", "--user", "ana")
        lab.cli("list", *tracker, "--since", since, "-o", "jobs.csv")
        lab.cli("list", *tracker, "--since", since, "-o", "team.html")
    finally:
        server.stop()
    names = ["jobs", "gpu_hours", "gpu_energy_J", "gpu_cost", "idle_gpu_hours", "savable_gpu_hours", "lost_gpu_hours"]
    for totals, truth in [
        (result["total"], team.totals),
        *((own, team.by_user[own["user"]]) for own in result["groups"]),
    ]:
        assert [totals[name] for name in names] == pytest.approx([truth[name] for name in names])
    assert result["total"]["unknown"]["gpu_hours"] > 0
    assert [(line["location"], line["savable_gpu_hours"]) for line in result["lines"]] == [
        (line, pytest.approx(hours)) for line, hours in team.savable_by_line.most_common()
    ]
    assert [array["array"] for array in result["arrays"]] == ["slurm-77"]
    assert {(job["user"], job["experiment"]) for job in part["jobs"]} == {("ana", "experiment 1")}
    with (lab.folder / "jobs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 100
    assert {row["user"] for row in rows} == {"ana", "bo", f"'{USERS[2]}", USERS[3]}
    check_at_both_widths(page, lab.folder / "team.html", "GPU use of 100 jobs", "The lines to mend first")


def test_a_job_has_the_same_record_in_its_folder_and_in_the_tracker(lab, store):
    Run(lab.savedir, Job("h100").repeat(20, (0.2, 0, LOADING), (0.1, 1, FORWARD), counts=(8, 0, 0)), outcome="killed")
    lab.cli("sync")
    (recorded,), (tracked,) = listed(lab)["jobs"], listed(lab, "--tracking-uri", store.uri)["jobs"]
    for name in ("gpu_hours", "gpu_energy_J", "idle_gpu_hours", "savable_gpu_hours", "lost_gpu_hours"):
        assert tracked[name] == pytest.approx(recorded[name], rel=1e-4) != 0
    assert (tracked["state"], tracked["waste"]) == ("killed", recorded["waste"])


def test_jobs_that_met_on_a_gpu_count_it_once(lab):
    write_call(lab.savedir / "a", seconds=3600, power_W=500)
    write_call(lab.savedir / "b", seconds=3600, power_W=500, start=EPOCH_START + 1800)
    total = listed(lab, lab.savedir, lab.savedir)["total"]
    assert (total["jobs"], total["gpu_hours"], total["gpu_energy_J"]) == pytest.approx((2, 1.5, 2.7e6), rel=1e-3)


def test_a_dead_jobs_report_opens_with_its_ending(lab, page):
    Run(lab.savedir, trained().add(70, site=BLOCKED), outcome="killed", sources={"train.py:9": "upload(file)"})
    lab.cli("report", "-o", "dead.html")
    check_at_both_widths(page, lab.folder / "dead.html", "The job hung.", "upload(file)", "give it a timeout")


def test_a_swipe_on_a_chart_scrolls_and_a_drag_zooms_only_the_time(lab, page):
    write_call(lab.savedir / "job")
    lab.cli("report", "-o", "report.html")
    phone = page.context.browser.new_page(viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)
    for each, dragmode in ((page, "zoom"), (phone, False)):
        each.goto((lab.folder / "report.html").as_uri())
        layout = "document.querySelector('.js-plotly-plot')._fullLayout"
        each.wait_for_function(f"mode => {layout}.dragmode === mode && {layout}.yaxis.fixedrange", arg=dragmode)


def test_a_job_is_found_by_the_name_of_its_run(lab):
    tracker = {"event": "tracker", "tracking_uri": "x", "experiment_name": "x", "first_rank": 0, "owns_runs": True}
    write_call(lab.savedir / "job", extra_events=[{**tracker, "run_name": "lr/0.1"}])
    assert json.loads(lab.cli("summary", "lr/0.1", "--json").stdout)["name"] == "lr/0.1"


def test_a_slower_job_is_plainly_so(lab, page):
    Run(lab.folder / "before", Job("h100").repeat(15, (0.1, 1, FORWARD), counts=(8, 0, 0)))
    Run(lab.folder / NAME, Job("h100").repeat(15, (0.1, 0, LOADING), (0.1, 1, FORWARD), counts=(8, 0, 0)))
    options = ("--max-slowdown", 3, "--markdown", "-o", "slower.html")
    text = lab.cli("compare", "before", NAME, *options, exit_code=1).stdout
    assert all(words in text for words in ("is slower than before", "**Gate failed:**", "input_bound is new"))
    assert not any(markup in text for markup in ("a|b", "<b>", "@ana", "#1", "[c]"))
    check_at_both_widths(page, lab.folder / "slower.html", f"{NAME} is slower than before", "Gate failed:")


def test_hugging_face_parses_the_model_card(lab):
    from huggingface_hub import ModelCard

    write_call(lab.savedir / "a", seconds=3600, power_W=500)
    write_call(lab.savedir / "b", seconds=3600, power_W=500, start=EPOCH_START + 4000)
    assert "--carbon-intensity" in lab.cli("model-card", "a", exit_code=2).stderr
    options = ("--carbon-intensity", 400, "--training-type", "x: y\n---\nz")
    card = ModelCard(lab.cli("model-card", "a", "b", "a", *options).stdout)
    block = card.data.to_dict()["co2_eq_emissions"]
    assert (block["emissions"], block["training_type"]) == (400, "x: y --- z")
    assert "2 GPU-hours" in card.text
    assert "not the rest of the node" in card.text
