"""Jobs on a real Slurm. Those marked `schedulers` take long, and run under `make test-schedulers`."""

import shutil
import textwrap
from pathlib import Path

import pytest

from tests.support.jobs import JOB_S, PLAIN, RANKS, WATTS, check_one_job
from tests.support.programs import require_program
from tests.support.slurm import Slurm
from tests.support.trackers import MLflowServer, Tracker
from tests.support.waiting import wait_until

# Both nodes are this machine, so each is shown a pair of boards of its own.
ON_NODE = """#!/bin/bash
[ "$(hostname)" = n1 ] && export CUDA_VISIBLE_DEVICES=0,1 || export CUDA_VISIBLE_DEVICES=2,3
exec "$@"
"""
RUN = "./on-node itwin-profile run"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, empty_store):
    slurm = Slurm()
    store = Path(shutil.copy(empty_store, tmp_path_factory.mktemp("slurm-server")))
    server = MLflowServer(store, slurm.inside(store.parent))
    try:
        yield slurm, server.start().uri, f"sqlite:///{store}"
    finally:
        slurm.close()
        server.stop()


class Batch:
    """Submits scripts from a lab, and reads the tracker's store."""

    def __init__(self, lab, slurm, tracker):
        self._lab, self.slurm, self.tracker = lab, slurm, tracker

    def submit(self, script, *options):
        self._lab.write("job.sh", "#!/bin/bash\n" + textwrap.dedent(script))
        words = ["sbatch", "--parsable", "--output=job.out", "--open-mode=append", *options, "job.sh"]
        return self._lab.spawn(*self.slurm.inside(self._lab.folder), *words).finish().stdout.strip()

    def run(self, script, *options):
        self.submit(script, *options)
        self.slurm.wait_for_jobs()
        print(output := (self._lab.folder / "job.out").read_text())
        return output

    def wait_for_training(self, ranks):
        wait_until(lambda: self._lab.recorded_s() >= JOB_S and len(self._lab.summary().gpus) == ranks, "training")


@pytest.fixture
def batch(lab, cluster, request):
    slurm, uri, store = cluster
    lab.gpus(4, watts=WATTS)
    lab.write("on-node", ON_NODE).chmod(0o755)
    lab.env.update(slurm.env, MLFLOW_TRACKING_URI=uri, MLFLOW_EXPERIMENT_NAME=request.node.name)
    yield Batch(lab, slurm, Tracker(store, request.node.name))
    slurm.ask("scancel", "--user=root")
    slurm.wait_for_jobs()


def test_srun_on_two_nodes(lab, batch):
    batch.run(f"srun {RUN} {PLAIN} {JOB_S}", "--nodes=2", "--ntasks-per-node=2", "--time=60")
    assert check_one_job(lab, batch.tracker, [0, 1, 2, 3]).complete
    asked = {request.resource: request.asked for request in lab.summary().slurm_requests}
    assert (asked["cores"], asked["time_s"]) == (2, 3600)


@pytest.mark.parametrize(
    "words",
    [f"{PLAIN} 200", pytest.param(f"-- python {PLAIN} 200", marks=pytest.mark.schedulers)],
    ids=["script", "command"],
)
def test_a_cancelled_job_is_killed_with_its_total(lab, batch, words):
    job = batch.submit(f"srun {RUN} {words}", "--nodes=2")
    batch.wait_for_training(2)
    batch.slurm.ask("scancel", job)
    batch.slurm.wait_for_jobs()
    check_one_job(lab, batch.tracker, [0, 2], "KILLED")
    assert [run.info.status for run in batch.tracker.workers()] == ["KILLED"] * 2
    assert (lab.summary().ending.kind, lab.summary().ending.rank) == ("cancelled", None)


@pytest.mark.schedulers
def test_a_cancelled_job_reaches_a_local_store(lab, batch, store):
    job = batch.submit(f"exec {RUN} {PLAIN} 200")
    batch.wait_for_training(1)
    batch.slurm.ask("scancel", job)
    batch.slurm.wait_for_jobs()
    check_one_job(lab, store, [0], "KILLED")


@pytest.mark.schedulers
def test_a_time_limit(lab, batch):
    assert "TIME LIMIT" in batch.run(f"srun {RUN} {PLAIN} 500", "--nodes=2", "--time=1")
    assert check_one_job(lab, batch.tracker, [0, 2], "KILLED").ending.kind == "time_limit"


def test_a_rank_that_fails_takes_the_others_with_it(lab, batch):
    batch.submit(f"srun --kill-on-bad-exit {RUN} {PLAIN} 200", "--nodes=2")
    batch.wait_for_training(2)
    (lab.folder / "fail").touch()
    batch.slurm.wait_for_jobs()
    assert check_one_job(lab, batch.tracker, [0, 2], "FAILED").ending.rank == 1
    assert [run.info.status for run in batch.tracker.workers()] == ["KILLED", "FAILED"]


@pytest.mark.schedulers
def test_a_requeued_job_is_one_and_complete(lab, batch):
    job = batch.submit(f"srun {RUN} {PLAIN} $((SLURM_RESTART_COUNT ? {JOB_S} : 200))", "--nodes=2", "--requeue")
    batch.wait_for_training(2)
    batch.slurm.ask("scontrol", "requeue", job)
    wait_until(lambda: batch.slurm.ask("squeue", "--noheader", "--format=%T") == "PENDING", "the requeue")
    batch.slurm.ask("scontrol", "update", f"JobId={job}", "StartTime=now")
    batch.slurm.wait_for_jobs()
    summary = check_one_job(lab, batch.tracker, [0, 2])
    assert (summary.complete, summary.restarts, batch.tracker.job().data.tags["job_restarts"]) == (True, 1, "1")


@pytest.mark.schedulers
def test_an_offline_array_and_sync_all(lab, batch):
    batch.run(f"{RUN} --offline {PLAIN} 2", "--array=0-2")
    lab.spawn(*batch.slurm.inside(lab.folder), "itwin-profile", "sync", "--all").finish()
    assert sum("job_gpu_energy_J" in run.data.metrics for run in batch.tracker.runs()) == 3


@pytest.mark.schedulers
@pytest.mark.parametrize(
    ("script", "gpus"),
    [
        (f"srun {RUN} {RANKS} spawn", [0, 1, 2, 3]),
        (f"itwin-profile run -- srun ./on-node python {PLAIN} {JOB_S}", [0, 2]),
        (
            f"mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include lo --bind-to none {RUN} {PLAIN} {JOB_S}",
            [0, 2],
        ),
        (
            "for node in 0 1; do srun -N1 -n1 -r$node ./on-node torchrun --nnodes 2 --node-rank $node "
            f"--master-addr n1 --no-python itwin-profile run {PLAIN} {JOB_S} & done; wait",
            [0, 2],
        ),
        (
            f"srun {RUN} -- bash -c 'torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr n1 "
            f"--nproc-per-node 2 {RANKS} launched'",
            [0, 1, 2, 3],
        ),
    ],
    ids=["spawn", "run around srun", "mpirun", "one srun for each node", "torchrun"],
)
def test_each_shape_is_one_job(lab, batch, script, gpus):
    require_program("mpirun.openmpi")
    batch.run(script, "--nodes=2")
    assert check_one_job(lab, batch.tracker, gpus).complete


@pytest.mark.schedulers
def test_two_scripts_in_one_step_are_two_jobs(lab, batch):
    batch.run(f"for each in a b; do itwin-profile run --savedir $each {PLAIN} 3 & done; wait")
    assert len(batch.tracker.workers()) == 2


@pytest.mark.schedulers
def test_two_steps_of_several_nodes_at_once(lab, batch):
    step = f"srun --overlap {RUN} --nproc-per-node 1 {PLAIN} 3"
    batch.run(f"{step} & {step}; wait", "--nodes=2")
    assert [lab.summary(folder).complete for folder in lab.savedir.iterdir()] == [True, True]


@pytest.mark.schedulers
def test_one_process_in_an_interactive_shell(lab, batch):
    typed = lab.write("typed", f"{RUN} {PLAIN} {JOB_S}; exit\n")
    command = "srun --ntasks=4 --nodes=1 --pty bash --norc"
    lab.spawn(*batch.slurm.inside(lab.folder), "sh", "-c", f"script -qec '{command}' /dev/null < {typed}").finish()
    check_one_job(lab, batch.tracker, [0])
