"""Delivery is never stuck, and finalizing is cheap and can be repeated: real processes against a real server."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.delivery.finalize import JobFinalizer
from itwin_profile.loggers.mlflow.client import connect
from itwin_profile.loggers.mlflow.runs import RunNotThereYetError, RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.events import Start
from tests.support.recordings import EPOCH_START, write_call
from tests.support.soak import soak
from tests.support.trackers import Tracker
from tests.support.waiting import wait_until

PATIENT = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150, "ITWIN_PROFILE_START_TIMEOUT": 60}


def has(server, key):
    return any(key in run.data.metrics for run in server.runs())


def sync(lab, server, *job, **options):
    return lab.cli("sync", *job, "--experiment-name", server.experiment, **options)


def test_a_short_soak(lab, server, proxy):
    counts, wrong = soak(lab, proxy, server, faults=25, seed=1)
    assert wrong == []
    assert counts["epoch_gpu_energy_J"] >= 5


def test_a_job_run_answers_questions_and_no_sampler_imports_mlflow(lab, server):
    lab.gpus(2, watts=[200, 400])
    script = lab.copy_program("tracker/job.py", "repository/train.py")
    git = ["git", "-C", script.parent, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "Start"], ["rev-parse", "HEAD"]):
        commit = subprocess.run([*git, *command], check=True, capture_output=True, text=True).stdout.strip()
    result = lab.torchrun(2, script, SECONDS=8, LOGNAME="ann", PYTHONPROFILEIMPORTTIME=1, **PATIENT).finish()
    assert "| requests\n" in result.stderr.replace("  ", "")
    assert " mlflow\n" not in result.stderr
    job, summary = server.job(), lab.summary()
    expected = {
        "mean_gpu_utilization_percent": 80,
        "mean_gpu_power_W": 4800 / summary.duration_s,
        "gpu_hours": 16 / 3600,
    }
    expected.update(peak_gpu_memory_MiB=summary.gpus[0].peak_memory_MiB, gpu_energy_coverage=1, gpu_energy_J=4800)
    assert {key: job.data.metrics[f"job_{key}"] for key in expected} == pytest.approx(expected, rel=0.03)
    assert "GPU idle 20% of the run" in job.data.tags["mlflow.note.content"]
    for tags in (run.data.tags for run in server.runs()):
        source = [tags[f"mlflow.{key}"] for key in ("user", "source.name", "source.git.commit")]
        assert source == ["ann", str(script), commit]
    assert {"gpu-report.html", "recording"} == {each.path for each in server.client.list_artifacts(job.info.run_id)}


def test_a_users_run_keeps_its_description_and_tags_and_a_prefix_moves_only_our_keys(lab, server):
    lab.gpus(watts=[200])
    lab.run_program("delivery/own_run.py", **PATIENT)
    (run,) = server.runs()
    assert (run.data.tags["mlflow.note.content"], run.data.tags["host"]) == ("mine", "my name for it")
    assert [key for key in run.data.metrics if not key.startswith("system/")] == ["loss"]
    assert run.data.metrics["system/gpu_energy_J"] == pytest.approx(
        run.data.metrics["system/job_gpu_energy_J"], abs=0.1
    )


def test_our_description_follows_the_job_until_the_user_edits_it(lab, server):
    descriptions = []
    for number, percent in enumerate((20, 100, 50)):
        write_call(lab.savedir / "job", start=EPOCH_START + 100 * number, utilization=percent)
        assert "savedir also has" not in sync(lab, server, "job").stderr
        descriptions.append(server.job().data.tags["mlflow.note.content"].partition("\n")[0])
        if number == 1:
            server.client.set_tag(server.job().info.run_id, "mlflow.note.content", "edited")
    job = server.job().info
    link = f"[Open the GPU report](#/experiments/{job.experiment_id}/runs/{job.run_id}/artifacts/gpu-report.html)"
    assert descriptions == [f"{link}. GPU idle 80% of the run.", f"{link}. GPU idle 40% of the run.", "edited"]


@pytest.mark.parametrize("fault", ["hang", "500"])
def test_metrics_and_totals_never_wait_for_an_artifact(lab, server, proxy, fault):
    lab.gpus(watts=[200])
    proxy.fault = lambda path, headers, body: fault if "artifacts" in path else None
    trainer = lab.start_program("delivery/logs_a_file.py", **PATIENT)
    wait_until(lambda: has(server, "loss") and has(server, "gpu_power_W"), "the metrics")
    lab.write("stop", "")
    wait_until(lambda: has(server, "job_gpu_energy_J"), "the total")
    if fault == "500":
        assert "cannot deliver the logged files to MLflow (HTTP 500" in trainer.finish().stderr
        assert "not every artifact; to deliver: itwin-profile sync" in trainer.stderr
    proxy.fault = None
    trainer.finish()
    lab.cli("sync", "own-folder")
    assert [each.path for each in server.client.list_artifacts(server.workers()[0].info.run_id)] == ["checkpoint.txt"]
    assert not lab.savedir.exists()


def test_nodes_with_no_shared_disk_and_no_artifact_store_give_a_total(lab, server, proxy):
    proxy.fault = lambda path, headers, body: "400" if "artifacts" in path else None
    for rank, gpu in enumerate((0, 1, 1)):
        write_call(lab.folder / f"node-{rank}/job", rank, 3, gpu=gpu, power_W=100 * (gpu + 1))
        assert "cannot deliver the recording" in sync(lab, server, f"node-{rank}").stderr
    assert [server.job().data.metrics[f"job_gpu_energy_{name}"] for name in ("J", "coverage")] == [20 * 300, 1]


def test_a_refused_key_or_a_deleted_run_is_skipped_with_the_reason(lab, server, proxy):
    for rank in range(2):
        write_call(lab.savedir / "job", rank, 2)
    proxy.fault = lambda path, headers, body: "400" if b'"gpu_memory_used_MiB"' in body else None
    assert sync(lab, server).stderr.count("cannot deliver gpu_memory_used_MiB to MLflow (HTTP 400") == 1
    assert [len(server.history(run, "gpu_power_W")) for run in server.workers()] == [20, 20]
    given = server.client.create_run(server.job().info.experiment_id).info.run_id
    server.client.delete_run(given)
    tracker = {"event": "tracker", **MLflowTarget(server.uri, run_id=given).to_json()}
    write_call(lab.savedir / "job", 0, 2, start=EPOCH_START + 100, extra_events=[tracker])
    write_call(lab.savedir / "job", 1, 2, start=EPOCH_START + 100)
    assert f"the run {given} is deleted" in sync(lab, server).stderr
    assert [len(server.history(run, "gpu_power_W")) for run in server.workers()] == [20, 40]


def test_sync_completes_curves_that_were_cut_off(lab, server, proxy):
    write_call(lab.savedir / "job", seconds=1200)
    sent = []

    def second_part_fails(path, headers, body):
        sent.extend([body] * (b'"job_gpu_power_W"' in body))
        return "503" if len(sent) > 1 else None

    proxy.fault = second_part_fails
    sync(lab, server, exit_code=1)
    assert 0 < len(server.history(server.job(), "job_gpu_power_W")) < 1200
    proxy.fault = None
    sync(lab, server)
    assert [each.step for each in server.history(server.job(), "job_gpu_power_W")] == list(range(1200))


def test_one_dropped_connection_is_no_outage_and_each_real_one_is_reported(lab, server, proxy):
    lab.gpus(watts=[200])
    trainer = lab.start_program("tracker/job.py", **PATIENT)

    def fail_next(count):
        seen, faults = len(proxy.requests), ["reset"] * count
        proxy.fault = lambda *request: faults.pop() if faults else None
        wait_until(
            lambda: not faults and proxy.requests[seen:][-1][1].endswith("log-batch") and not proxy.requests[-1][0],
            "recovery",
        )

    wait_until(lambda: has(server, "gpu_power_W"), "the first samples")
    for count, warnings in ((1, 0), (3, 1), (3, 2)):
        fail_next(count)
        wait_until(lambda: trainer.stderr.count("cannot deliver") == warnings, "the warnings")  # noqa: B023
    lab.write("stop", "")
    assert trainer.finish().stderr.count("cannot deliver") == 2


def test_what_the_finalizer_delivers_is_not_called_missing(lab, server):
    lab.gpus(watts=[200])
    result = lab.run_program("tracker/job.py", SECONDS=2, **{**PATIENT, "ITWIN_PROFILE_FLUSH_TIMEOUT": 0})
    assert "sync" not in result.stderr
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(400, rel=0.1)


def test_many_calls_of_one_job_share_their_tags_and_continue_the_series(lab, server):
    lab.gpus(watts=[200])
    energies_J = lab.run_program("delivery/many_calls.py", 8, **PATIENT).told["energies_J"]
    (worker,) = server.workers()
    assert sum(key.startswith("itwin_profile.delivered.") for key in worker.data.tags) == 1
    assert [each.step for each in server.history(worker, "gpu_energy_J")] == list(range(8))
    assert worker.data.metrics["gpu_energy_J"] == pytest.approx(sum(energies_J), abs=0.01)
    assert "Delivered 0 new" in lab.cli("sync").stdout


def test_a_repeated_sync_asks_no_more_for_40_calls_than_for_3(lab, server, proxy):
    requests = []
    for calls in (3, 40):
        for number in range(calls):
            write_call(lab.savedir / f"job-{calls}", start=EPOCH_START + 10 * number, seconds=2)
        for _ in range(2):
            before = len(proxy.requests)
            JobFinalizer(lab.savedir / f"job-{calls}", None, proxy.uri, print, server.experiment).deliver_totals()
        requests.append(len(proxy.requests) - before)
    assert requests[0] == requests[1]
    assert max(len(run.data.tags) for run in server.runs()) < 15


def test_several_jobs_of_one_process_all_get_their_totals(lab, server):
    lab.gpus(watts=[200])
    energies_J = lab.run_program("delivery/many_calls.py", 4, "apart", **PATIENT).told["energies_J"]
    totals_J = [run.data.metrics["job_gpu_energy_J"] for run in server.runs() if "job_gpu_hours" in run.data.metrics]
    assert sorted(totals_J) == pytest.approx(sorted(energies_J))


def test_a_password_that_is_set_late_gives_live_charts(lab, server, proxy):
    lab.gpus(watts=[200])
    proxy.fault = lambda path, headers, body: None if "Authorization" in headers else "401"
    trainer = lab.start_program("delivery/logs_in_late.py")
    wait_until(lambda: "HTTP 401" in trainer.stderr, "the refusal")
    lab.write("log in", "")
    wait_until(lambda: has(server, "gpu_power_W"), "live samples")
    lab.write("stop", "")
    trainer.finish()


@pytest.mark.parametrize("old", ["another experiment", "another cluster", "an earlier launch"])
def test_a_rank_never_joins_an_old_job_with_the_same_id(server, old):
    def tree(rank, experiment, at, cluster="a"):
        job = JobIdentity(f"id-{server.experiment}", at - 1 if old == "an earlier launch" else None, cluster)
        start = Start("measurement", job, Rank(rank, rank, 2), at, "node", 1, "ddp")
        return RunTree(connect(server.uri), MLflowTarget(server.uri, experiment), start)

    experiment = f"old-{server.experiment}" if old == "another experiment" else server.experiment
    earlier = tree(0, experiment, EPOCH_START, "b" if old == "another cluster" else "a")
    with pytest.raises(RunNotThereYetError):
        tree(1, server.experiment, EPOCH_START + 600)
    jobs = [tree(rank, server.experiment, EPOCH_START + 600).job.run_id for rank in range(2)]
    assert jobs[0] == jobs[1] != earlier.job.run_id


def test_a_rank_finds_the_first_ranks_run_among_over_100_experiments(lab, server, proxy):
    client, job = connect(proxy.uri), JobIdentity(f"id-{server.experiment}")
    given = server.client.create_run(client.create_experiment(f"users-{server.experiment}")).info.run_id
    for number in range(101):
        client.create_experiment(f"{server.experiment}-{number}")
    proxy.fault = lambda path, _, body: "400" if len(json.loads(body or "{}").get("experiment_ids", [])) > 100 else None
    for rank, parent in enumerate((given, None)):
        start = Start("measurement", job, Rank(rank, rank, 2), EPOCH_START, "node", 1, "ddp")
        assert RunTree(client, MLflowTarget(proxy.uri, "unused", parent_run_id=parent), start).job.run_id == given


def test_runs_that_are_made_at_once_become_one(server):
    start = Start("measurement", JobIdentity("job"), Rank(), EPOCH_START, "node", 1, "ddp")
    target = MLflowTarget(server.uri, server.experiment)
    connect(server.uri).create_experiment(server.experiment)
    with ThreadPoolExecutor(2) as pool:
        trees = list(pool.map(lambda _: RunTree(connect(server.uri), target, start), range(2)))
    assert {tree.worker.run_id for tree in trees} == {run.info.run_id for run in server.workers()}
    assert len(server.runs()) == 2


def test_two_syncs_at_once_give_one_run_and_one_total(lab, server):
    for number in range(2):
        write_call(lab.savedir / "job", start=EPOCH_START + 1000 * number, seconds=300)
    command = [sys.executable, "-m", "itwin_profile", "sync", "--experiment-name", server.experiment]
    [each.finish() for each in [lab.spawn(*command), lab.spawn(*command)]]
    (worker,) = server.workers()
    assert server.values(server.job(), "job_gpu_energy_J") == server.values(worker, "gpu_energy_J")[-1:] == [180_000]
    assert len(server.values(worker, "gpu_power_W")) == 600


def test_sync_of_a_running_job_ends_and_does_no_harm(lab, server):
    lab.gpus(watts=[200])
    trainer = lab.start_program("tracker/job.py", **PATIENT)
    wait_until(lambda: has(server, "gpu_power_W"), "the first samples")
    assert "cannot" not in lab.cli("sync").stderr
    assert server.job().info.status == "RUNNING"
    lab.write("stop", "")
    trainer.finish()
    steps = [each.step for each in server.history(server.workers()[0], "gpu_energy_J")]
    assert steps == list(range(len(steps)))
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(lab.summary().gpu_energy_J)


def test_a_stale_view_does_not_replace_the_whole_one(lab, server):
    write_call(lab.folder / "slow/job", 1, 2)
    slow = JobFinalizer(lab.folder / "slow/job", None, server.uri, print, server.experiment)
    for rank in range(2):
        write_call(lab.savedir / "job", rank, 2)
    stale = slow._by_rank[1]
    sync(lab, server)
    slow.deliver_totals()
    slow._write_totals(stale)
    assert (server.job().data.tags["job_missing_ranks"], server.job().data.metrics["job_gpu_energy_J"]) == (
        "none",
        12_000,
    )


def test_a_recording_that_is_deleted_in_mid_run_is_restored(lab):
    lab.gpus(watts=[200])
    trainer = lab.start_program("tracker/job.py", ITWIN_PROFILE_OFFLINE="true")
    wait_until(
        lambda: list(lab.savedir.glob("*/*/*.samples.bin")) and list(lab.savedir.glob("*/*/*.profile.*")), "files"
    )
    wait_until(lambda: lab.recorded_s() >= 3, "a job long enough for its bound")
    shutil.rmtree(lab.savedir, ignore_errors=True)
    lab.write("stop", "")
    true_J = trainer.finish().told["true_J"]
    assert (lab.summary().complete, lab.summary().gpu_energy_J) == (True, pytest.approx(true_J, rel=0.05))
    assert "to browse" not in trainer.stderr


def test_a_users_wandb_run_stays_open_and_keeps_its_id(lab):
    lab.gpus(watts=[200])
    result = lab.run_program("delivery/wandb_users_run.py", HOME=lab.folder, WANDB_RUN_ID="trial", WANDB_SWEEP_ID="s")
    assert result.told["is_open"]
    names = [path.stem for path in lab.folder.rglob("offline-run-*/*.wandb")]
    assert (len(names), names.count("run-trial")) == (2, 1)


def test_an_inner_monitor_has_the_figures_of_its_own_span(lab):
    lab.gpus()
    told = lab.run_program("delivery/inner_monitor.py").told
    inner = told["inner"]
    assert told["collected"] <= 5
    assert [inner["gpu_energy_J"], inner["phases"][0]["gpu_energy_J"]] == pytest.approx([told["true_J"]] * 2, rel=0.04)
    assert inner["duration_s"] == pytest.approx(told["true_s"], abs=0.02)
    assert (inner["samples"], inner["phases"][0]["count"], inner["complete"], lab.summary().samples) == (7, 1, True, 12)


def test_the_debug_log_has_both_sides(lab):
    lab.gpus(watts=[200])
    uri = "http://ann:hunter2@127.0.0.1:1"
    timeouts = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 3, "ITWIN_PROFILE_FINISH_TIMEOUT": 0}
    lab.run_program(
        "tracker/job.py", SECONDS=1, ITWIN_PROFILE_DEBUG_LOG="debug.log", MLFLOW_TRACKING_URI=uri, **timeouts
    )
    text = (lab.folder / "debug.log").read_text()
    assert all(part in text for part in ("MainProcess", "itwin-profile-sampler", "Traceback", "ConnectionRefusedError"))
    assert "hunter2" not in text


def test_a_sweep_sorts_in_mlflows_table_and_a_jobs_page_shows_its_verdict(lab, server, page):
    for name, percent, power_W in (
        ("middle", 60, 500),
        ("busy", [99] * 19 + [0], 300),
        ("idle", [36] * 19 + [99], 400),
    ):
        write_call(lab.savedir / name, utilization=percent, power_W=power_W)
        sync(lab, server, lab.savedir / name)
    jobs = {run.info.run_name: run.info for run in Tracker(server.uri, server.experiment).runs()}
    address = f"{server.uri}/#/experiments/{jobs['idle'].experiment_id}/runs"
    for key, order in (("mean_gpu_utilization_percent", "busy middle idle"), ("gpu_energy_J", "middle idle busy")):
        page.goto("about:blank")
        page.goto(f"{address}?orderByKey=metrics.%60job_{key}%60&orderByAsc=false")
        links = [page.get_by_role("link", name=name, exact=True) for name in order.split()]
        tops = [link.first.bounding_box()["y"] for link in links]
        assert tops == sorted(set(tops))
    page.goto(f"{address}/{jobs['idle'].run_id}")
    page.get_by_text("GPU idle 61% of the run").first.wait_for()
    page.screenshot(path=lab.folder / "job.png")


def test_a_tracker_with_smaller_batches_gets_every_point(lab, server, proxy):
    write_call(lab.savedir / "job", seconds=300)
    proxy.fault = lambda path, _, body: "400" if body.count(b'"timestamp"') > 250 and "log-batch" in path else None
    assert "cannot" not in sync(lab, server).stderr
    assert len(server.history(server.workers()[0], "gpu_power_W")) == 300
    assert len(server.history(server.job(), "job_gpu_power_W")) == 300


def test_two_jobs_with_one_id_at_once_give_one_worker_and_count_their_gpu_once(lab, server):
    lab.gpus(watts=[200])
    same = {"ITWIN_PROFILE_JOB_ID": "same", **PATIENT}
    trainers = [lab.start_program("tracker/job.py", **same) for _ in range(2)]
    [each.wait_to_be_told("started") for each in trainers]
    wait_until(lambda: has(server, "gpu_power_W"), "the first samples")
    lab.write("stop", "")
    longest_J = max(each.finish().told["true_J"] for each in trainers)
    assert len(server.workers()) == 1
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(longest_J, rel=0.1)


def test_a_call_whose_sampler_was_cut_off_still_ends_in_mlflow(lab, server):
    lab.gpus(watts=[200])
    trainer = lab.start_program("tracker/job.py", ITWIN_PROFILE_FLUSH_TIMEOUT=0, ITWIN_PROFILE_FINISH_TIMEOUT=150)
    wait_until(lambda: has(server, "gpu_power_W"), "the first samples")
    trainer.sampler().suspend()
    lab.write("stop", "")
    trainer.finish()
    assert {run.info.status for run in server.runs()} == {"FINISHED"}
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(lab.summary().gpu_energy_J)
