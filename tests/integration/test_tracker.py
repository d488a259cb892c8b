"""Delivery to real MLflow stores and servers: the run tree, outages, `sync`, and job totals."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.loggers.entries import Metrics
from tests.support.programs import free_port
from tests.support.trackers import MLflowServer, Tracker
from tests.support.waiting import wait_until

JOB = "tracker/job.py"
PATIENT = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150}


def recorded(lab, key="gpu_power_W", job=None):
    batches = RecordingCursor.of_stream(lab.recording(job).calls[0]).batches(has_ended=True)
    entries = [entry for batch, _ in batches for entry in batch if isinstance(entry, Metrics)]
    return [(entry.step, entry.timestamp_ms, entry.values[key]) for entry in entries if key in entry.values]


def tracked(tracker, run, key="gpu_power_W"):
    return [(metric.step, metric.timestamp, metric.value) for metric in tracker.history(run, key)]


def has_samples(tracker):
    return any("gpu_power_W" in run.data.metrics for run in tracker.runs())


def test_calls_write_into_the_active_run_continue_its_series_and_leave_its_status(lab, store):
    lab.gpus(watts=[200])
    told = lab.run_program("tracker/two_calls_in_a_run.py", SLURM_JOB_ID=77, **PATIENT).told
    (run,) = store.runs()
    steps, energies = [metric.step for metric in store.history(run, "gpu_power_W")], store.values(run, "gpu_energy_J")
    assert told["status"] == "RUNNING"
    assert len(steps) == len(set(steps)) == 4
    assert energies == sorted(energies)
    assert [told["at_return"], run.data.metrics["job_gpu_energy_J"]] == pytest.approx(
        [sum(told["energies"])] * 2, abs=0.01
    )
    assert run.data.params == {}
    assert run.data.tags["itwin_profile.strategy"] == "non-distributed"
    assert {"host", "gpu_name", "gpu_uuid", "gpu_driver", "slurm_job_id", "gpu_energy_method"} <= set(run.data.tags)
    assert lab.summary().job_id == run.info.run_id


def test_a_script_can_log_params_of_our_names_after_our_first_delivery(lab, store):
    lab.gpus(watts=[200])
    lab.run_program("tracker/logs_our_param_names.py", **PATIENT)
    (run,) = store.runs()
    assert run.data.params == dict.fromkeys(["strategy", "global_rank", "global_world_size", "probing_interval"], "own")


def test_a_server_that_is_down_for_30_s_gets_every_point_once(lab, empty_store):
    lab.gpus(watts=[200])
    server = MLflowServer(Path(shutil.copy(empty_store, lab.folder))).start()
    try:
        tracker = Tracker(server.uri)
        trainer = lab.start_program(JOB, MLFLOW_TRACKING_URI=server.uri, **PATIENT)
        wait_until(lambda: has_samples(tracker), "the first samples")
        server.stop()
        stopped_s = lab.summary().duration_s
        wait_until(lambda: lab.summary().duration_s > stopped_s + 30, "30 s of outage")
        server.start()
        lab.write("stop", "")
        trainer.finish()
        (worker,) = tracker.workers()
        assert tracked(tracker, worker) == recorded(lab)
        assert set(np.diff([timestamp for _, timestamp, _ in recorded(lab)])[:-1]) == {500}
        assert trainer.stderr.count("cannot deliver") == 1
    finally:
        server.stop()


def test_503s_hangs_and_lost_answers_cost_no_sample_and_no_secret_is_kept(lab, server, proxy):
    lab.gpus(watts=[200])
    proxy.fault = "503"
    uri = proxy.uri.replace("//", "//alice:hunter2-password@")
    trainer = lab.start_program(JOB, MLFLOW_TRACKING_URI=uri, MLFLOW_HTTP_REQUEST_TIMEOUT=3, **PATIENT)
    for fault, path in (("503", ""), ("lost answers", "log-batch"), (None, "log-batch"), ("hang", "")):
        proxy.fault = fault
        wait_until(lambda: any(each[0] == fault and each[1].endswith(path) for each in proxy.requests), fault)  # noqa: B023
    wait_until(lambda: sum(each[0] == "hang" for each in proxy.requests) > 1, "a request to time out")
    command_lines = [part for process in lab.processes() for part in process.cmdline()]
    proxy.fault = None
    lab.write("stop", "")
    trainer.finish()
    (worker,) = server.workers()
    assert tracked(server, worker) == recorded(lab)
    assert not lab.summary().gpus[0].gaps
    files = [path.read_bytes().decode(errors="replace") for path in lab.savedir.rglob("*.*")]
    assert "hunter2" not in str([files, command_lines, trainer.stderr, [run.data.tags for run in server.runs()]])


def test_a_server_gone_for_good_delays_nothing_and_sync_makes_the_runs_later(lab, store):
    lab.gpus(watts=[200])
    dead = f"http://127.0.0.1:{free_port()}"
    result = lab.run_program(JOB, SECONDS=2, MLFLOW_TRACKING_URI=dead, ITWIN_PROFILE_FLUSH_TIMEOUT=3)
    assert result.told["stop_s"] < 3 + 2
    (line,) = [line for line in result.stderr.splitlines() if "itwin-profile sync" in line]
    folder = line.split()[-1]
    assert "does not answer" in lab.cli("sync", folder, exit_code=1).stderr
    lab.cli("sync", folder, "--tracking-uri", store.uri)
    assert "Delivered 0 new" in lab.cli("sync", folder, "--tracking-uri", store.uri).stdout
    (worker,), job = store.workers(), store.job()
    assert tracked(store, worker) == recorded(lab)
    assert (worker.info.run_name, worker.info.status, job.info.status) == ("worker_0", "FINISHED", "FINISHED")
    assert store.values(job, "job_gpu_energy_J") == [pytest.approx(result.told["true_J"], rel=0.03)]


def test_after_sigkill_to_the_group_sync_delivers_the_rest(lab, store):
    lab.gpus(watts=[200])
    trainer = lab.start_program(JOB)
    wait_until(lambda: has_samples(store), "the first samples")
    wait_until(lambda: len(recorded(lab)) > len(store.history(store.workers()[0], "gpu_power_W")), "a backlog")
    os.killpg(trainer.pid, signal.SIGKILL)
    killed_at = time.time()
    trainer.finish(-signal.SIGKILL)
    with lab.recording().calls[0].files.samples.open("ab") as file:
        file.write(b"torn")
    summary = json.loads(lab.cli("summary", lab.savedir, "--json").stdout)
    assert summary["complete"] is False
    assert killed_at - (summary["started_at"] + summary["duration_s"]) < 0.5 + 1  # an interval, and a busy machine
    lab.cli("sync")
    (worker,) = store.workers()
    assert tracked(store, worker) == recorded(lab)
    assert (worker.info.status, store.job().info.status) == ("KILLED", "KILLED")


def test_two_nodes_with_no_shared_disk_give_one_total(lab, server):
    lab.gpus(4, watts=[100, 200, 300, 400])
    ranks = lab.run_ranks(
        "tracker/two_gpus_a_node.py", 4, per_node=2, SECONDS=20, ITWIN_PROFILE_SAVEDIR="node-{node}", **PATIENT
    )
    true_J, job = sum(rank.told["true_J"] for rank in ranks), server.job()
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(true_J, rel=0.01)
    assert np.median(server.values(job, "job_gpu_power_W")) == pytest.approx(1000, rel=0.02)
    assert np.median(server.values(job, "job_gpu_utilization_percent")) == 80
    assert len(server.values(job, "job_gpu_power_W")) == len(
        {each.step for each in server.history(job, "job_gpu_power_W")}
    )
    assert [round(np.median(server.values(run, "gpu_power_W")), -1) for run in server.workers()] == [100, 200, 300, 400]
    assert {run.info.status for run in server.runs()} == {"FINISHED"}
    assert job.data.tags["job_missing_ranks"] == "none"
    assert lab.summary("node-0").missing_ranks == [2, 3]
    anywhere = json.loads(lab.cli("summary", f"runs:/{server.workers()[3].info.run_id}", "--json").stdout)
    assert (anywhere["complete"], anywhere["gpu_energy_J"]) == (True, pytest.approx(true_J, rel=0.01))


def test_several_nodes_only_record_for_a_store_on_disk_and_a_missing_rank_is_named(lab, store):
    lab.gpus(2, watts=[100, 100])
    ranks = lab.run_ranks(JOB, 2, per_node=1, SECONDS=1, ITWIN_PROFILE_SAVEDIR="node-{node}")
    assert all("only recorded, since several nodes" in rank.stderr for rank in ranks)
    assert not store.runs()
    assert "no recording from rank 0" in lab.cli("sync", "node-1").stderr
    assert store.job().data.tags["job_missing_ranks"] == "rank 0"
    lab.cli("sync", "node-0")
    assert store.job().data.tags["job_missing_ranks"] == "none"
    assert [run.info.run_name for run in store.workers()] == ["worker_0", "worker_1"]


@pytest.mark.long
def test_a_requeued_job_adds_to_its_total_from_another_node(lab, store):
    lab.gpus(watts=[200])
    slurm = {"SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0, **PATIENT}
    first = lab.start_program(JOB, ITWIN_PROFILE_SAVEDIR="node-a", **slurm)
    wait_until(lambda: has_samples(store), "the first samples")
    os.killpg(first.pid, signal.SIGTERM)
    first.finish(-signal.SIGTERM)
    wait_until(lambda: not lab.processes(), "the sampler to leave")
    assert store.job().info.status == "KILLED"
    lab.run_program(JOB, SECONDS=2, ITWIN_PROFILE_SAVEDIR="node-b", SLURM_RESTART_COUNT=1, **slurm)
    (worker,), job = store.workers(), store.job()
    both_J = lab.summary("node-a").gpu_energy_J + lab.summary("node-b").gpu_energy_J
    assert [job.data.metrics["job_gpu_energy_J"], worker.data.metrics["gpu_energy_J"]] == pytest.approx(
        [both_J] * 2, abs=0.01
    )
    assert store.values(worker, "gpu_energy_J") == sorted(store.values(worker, "gpu_energy_J"))
    assert job.info.status == "FINISHED"


@pytest.mark.long
def test_eight_ranks_open_one_new_sqlite_store_at_once(lab):
    lab.gpus(8, watts=[100] * 8)
    lab.run_ranks("tracker/job_then_own_writes.py", 8, SECONDS=2, **PATIENT)
    store = Tracker(f"sqlite:///{lab.folder}/mllogs/mlflow/mlflow.db")
    assert [len(store.history(run, "gpu_energy_J")) for run in store.workers()] == [
        len(call.rows()) for call in sorted(lab.recording().calls, key=lambda call: call.global_rank)
    ]
    assert sum(run.data.metrics.get("loss", 0) for run in store.runs()) == 0.5


def test_with_an_unwritable_savedir_the_tracker_still_gets_samples_and_total(lab, store):
    lab.gpus(watts=[200])
    lab.write("itwin-profile", "a file, where the folder should be")
    result = lab.run_program(JOB, SECONDS=5, TMPDIR=lab.folder, **PATIENT)
    assert result.stderr.count("cannot write") == 1
    assert len(store.values(store.workers()[0], "gpu_power_W")) == 10
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(result.told["true_J"], rel=0.03)


def test_offline_skips_the_tracker(lab, proxy):
    lab.gpus(watts=[200])
    assert "itwin-profile sync" in lab.run_program(JOB, SECONDS=1, ITWIN_PROFILE_OFFLINE="true").stderr
    assert not proxy.requests
    assert lab.summary().complete
