"""What a job had of its node: Slurm's allocation, and the node's own meters."""

from types import SimpleNamespace

import pytest

from itwin_profile.backends import node_energy
from itwin_profile.backends.host import HostReading
from itwin_profile.backends.node_energy import NodeMeter
from itwin_profile.sampler.allocation import times_in
from tests.support.fake_clock import FORWARD, UNIX_START, Job, Run

SLURM = {
    "SLURM_JOB_ID": "1",
    "SLURM_JOB_CPUS_PER_NODE": "32",
    "SLURM_JOB_GPUS": "0,1,2,3",
    "SLURM_JOB_START_TIME": str(int(UNIX_START) - 600),
    "SLURM_JOB_END_TIME": str(int(UNIX_START) + 85_800),
}


def lines(tmp_path, monkeypatch, variables, outcome="returned"):
    for name, value in {**SLURM, **variables}.items():
        monkeypatch.setenv(name, value)
    job = Job("h100").repeat(10, (0.2, 1, FORWARD), counts=(8, 0, 0))
    job.host_at = lambda at: HostReading(300, 10_240, None)
    return [request.line for request in Run(tmp_path, job, outcome=outcome).summary.slurm_requests]


def test_what_to_ask_for_has_a_margin(tmp_path, monkeypatch):
    assert lines(tmp_path, monkeypatch, {"SLURM_MEM_PER_NODE": "256000"}) == [
        "#SBATCH --cpus-per-task=4",
        "#SBATCH --mem=13G",
        "#SBATCH --gpus-per-node=1",
        "#SBATCH --time=00:15:00",
    ]


def test_fewer_cores_do_not_take_the_memory_away(tmp_path, monkeypatch):
    assert lines(tmp_path, monkeypatch, {"SLURM_MEM_PER_CPU": "450"})[1] == "#SBATCH --mem-per-cpu=3328M"


def test_nothing_is_cut_after_a_job_that_did_not_finish(tmp_path, monkeypatch):
    assert lines(tmp_path, monkeypatch, {"SLURM_MEM_PER_NODE": "256000"}, "killed") == [None] * 4


@pytest.mark.parametrize(
    ("limit", "seconds"), [("1:00", 60), ("2:00:00", 7200), ("1-00:30:00", 88_200), ("UNLIMITED", None)]
)
def test_squeues_time_limits(limit, seconds):
    assert times_in(f"{limit} 2026-01-01T00:00:00")["time_s"] == seconds


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_crays_counter_counts_until_it_is_reset(tmp_path):
    write(counter := tmp_path / "cray/pm_counters/energy", "1000 J 1790000000000000 us\n")
    meter = NodeMeter(tmp_path)
    for text, energy_J in (("1500 J", 500), ("", 500), ("1700 J", 700), ("3 J", None)):
        counter.write_text(text)
        meter.read()
        assert meter.energy_J == energy_J


def test_graces_modules_are_summed_without_their_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(node_energy, "time", SimpleNamespace(monotonic=iter([0, 2]).__next__))
    for number, label in enumerate(["Module Power Socket 0", "Grace Power Socket 0", "Module Power Socket 1"]):
        write(tmp_path / f"class/hwmon/hwmon{number}/device/power1_oem_info", f"{label}\n")
        write(tmp_path / f"class/hwmon/hwmon{number}/device/power1_average", "300000000\n")
    (meter := NodeMeter(tmp_path)).read()
    assert meter.energy_J == 1200


def test_a_node_with_no_meter_has_no_figure(tmp_path):
    assert NodeMeter(tmp_path).energy_J is None
