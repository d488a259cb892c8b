"""The whole product on models of real cards, through the real bindings and real processes."""

import json
import os
import re
import signal

import numpy as np
import pytest

from tests.simgpu.simgpu import Fault
from tests.support.lab import ROOT
from tests.support.traces import trace_path
from tests.support.waiting import wait_until

PATIENT = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150, "ITWIN_PROFILE_START_TIMEOUT": 60}


@pytest.mark.parametrize(
    ("vendor", "card", "error"),
    [
        ("nvidia", "h100", 0.01),
        pytest.param("nvidia", "geforce", 0.03, marks=pytest.mark.long),
        pytest.param("amd", "h100", 0.01, marks=pytest.mark.long),
    ],
)
def test_the_main_job_on_a_real_timeline(lab, server, vendor, card, error):
    trace, boards = trace_path("steps_input_bound.csv"), lab.gpus(2, vendor, card=card)
    overrides = [
        "_target_=replayed_trainer.ReplayedTrainer",
        "epochs=2",
        f"logger.experiment_name='{server.experiment}'",
    ]
    result = lab.torchrun(
        2, "-m", "itwin_profile", "train", ROOT / "configs/ddp.yaml", *overrides, TRACE=trace, **PATIENT
    ).finish()
    true_J = sum(json.loads(line)["true_J"] for line in re.findall(r"TOLD (\{.*?\})", result.stdout))
    job, workers = server.job(), server.workers()
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(true_J, rel=error)
    assert job.data.metrics["job_gpu_energy_coverage"] > 0.99
    assert sum(board.lost_joules for board in boards) < 0.03 * true_J
    idle_W, busy_W = boards[0].card.idle_watts, 0.85 * boards[0].limit_watts
    for worker in workers:
        assert np.median(server.values(worker, "gpu_utilization_percent")[:9]) == pytest.approx(54, abs=5)
        assert np.median(server.values(worker, "gpu_power_W")[:9]) == pytest.approx(
            idle_W + 0.54 * (busy_W - idle_W), rel=0.08
        )
    assert len(workers) == 2


@pytest.mark.parametrize(("card", "error"), [("h100", 0.2), pytest.param("geforce", 0.3, marks=pytest.mark.long)])
def test_a_real_input_bound_step_under_run(lab, card, error):
    lab.gpus(card=card)
    result = lab.cli("run", "--offline", ROOT / "tests/simgpu/replay.py", trace_path("steps_input_bound.csv"), 30)
    summary = lab.summary()
    loading_s = sum(cause.seconds for cause in summary.idle if cause.cause == "data loading")
    assert loading_s == pytest.approx(json.loads(result.stdout)["idle_s"]["loading"], rel=error)
    assert [finding.kind for finding in summary.findings] == ["input_bound"]


@pytest.mark.parametrize("fault", ["hang", "killed"])
def test_no_epoch_is_lost_or_gets_anothers_energy(lab, fault):
    (board,) = lab.gpus()
    trainer = lab.start_program("epochs.py")

    def wait_for_epochs(more):
        count = trainer.wait_to_be_told("epochs")
        wait_until(lambda: trainer.told["epochs"] >= count + more, "more epochs")

    wait_for_epochs(3)
    board.faults = Fault.HANG if fault == "hang" else Fault.CRASH
    wait_for_epochs(4)
    board.faults = Fault.NONE
    wait_for_epochs(6)
    if fault == "killed":  # The sampler that closes the recording reads nothing, and must still know the method.
        board.faults = Fault.CRASH
        wait_for_epochs(1)
    lab.write("stop", "")
    count, summary = trainer.finish().told["epochs"], lab.summary()
    assert [epoch.epoch for epoch in summary.epochs] == list(range(count))
    assert len(list(lab.recording().calls[0].events("epoch"))) == count
    known_J = [epoch.gpu_energy_J for epoch in summary.epochs if epoch.gpu_energy_J is not None]
    assert 3 <= len(known_J) <= count - 3
    assert known_J == pytest.approx([600] * len(known_J), rel=0.08)
    assert "of GPU energy (counter" in trainer.stderr


@pytest.mark.parametrize("whole_job", [True, False])
def test_a_suspension_is_named(lab, whole_job):
    lab.gpus()
    trainer = lab.start_program("sleeps.py", 7, ITWIN_PROFILE_START_TIMEOUT=60)
    trainer.wait_to_be_told("started")
    send = os.killpg if whole_job else os.kill
    send(trainer.pid, signal.SIGSTOP)
    lab.spawn("sleep", 4).finish()  # The length of the fault.
    send(trainer.pid, signal.SIGCONT)
    trainer.finish()
    summary = lab.summary()
    if whole_job:
        assert summary.unmeasured_s == pytest.approx(4, abs=1)
        assert "Nothing is known of the other" in summary.verdict
    else:
        assert {cause.cause: cause.seconds for cause in summary.idle}["suspended by a signal"] == pytest.approx(
            4, abs=1
        )


def test_a_late_start_shows_its_coverage_everywhere(lab, store):
    (board,) = lab.gpus(watts=[200])
    board.faults = Fault.HANG
    script = ROOT / "tests/programs/sleeps.py"
    trainer = lab.spawn("itwin-profile", "run", script, 8, **{**PATIENT, "ITWIN_PROFILE_START_TIMEOUT": 0})
    wait_until(lambda: "driver does not answer" in trainer.stderr, "the warning")
    board.faults = Fault.NONE
    trainer.finish()
    coverage = lab.summary().gpu_energy_coverage
    assert 0.1 < coverage < 0.8
    assert re.search(r"\(coverage \d\d%\)", trainer.stderr)
    assert store.job().data.metrics["job_gpu_energy_coverage"] == pytest.approx(coverage)
    assert float(store.workers()[0].data.tags["gpu_energy_coverage"]) == pytest.approx(coverage, abs=0.01)
    lab.cli("report", "-o", "report.html")
    for text in (lab.cli("summary").stdout, lab.cli("list").stdout, (lab.folder / "report.html").read_text()):
        assert f"(covers {coverage:.0%})" in text


@pytest.mark.parametrize(
    ("vendor", "reasons", "limit_W", "advice"),
    [
        ("nvidia", 0x4, 700, None),
        ("nvidia", 0x200 | 0x400, 700, None),
        ("amd", 0x4, 700, None),
        ("nvidia", 0x80, 700, "power supply"),
        ("amd", 0x4, 400, "Raise the limit"),
    ],
)
def test_the_default_power_cap_is_no_throttling(lab, vendor, reasons, limit_W, advice):
    (board,) = lab.gpus(1, vendor, watts=[689])
    board.throttle, board.limit_watts = reasons, limit_W
    lab.run_program("sleeps.py", 3.5)
    findings = lab.summary().findings
    assert [(each.kind, advice in each.advice, each.seconds) for each in findings] == [
        ("throttled", True, None)
    ] * bool(advice)
    assert bool(np.nanmax(lab.recording().calls[0].rows()["throttle"])) == bool(advice)


def test_a_mapped_data_set_is_no_leak_and_shared_pages_count_once(lab):
    lab.gpus()
    lab.run_program("maps_a_data_set.py")
    assert "memory_growth" not in [each.kind for each in lab.summary().findings]
    assert 300 < np.nanmedian(lab.recording().calls[0].rows()["host_memory_used_MiB"]) < 450


def test_our_own_process_under_the_hosts_pid_is_no_neighbour(lab):
    lab.gpus(watts=[200])[0].pid = 4_194_000  # No process here has it.
    lab.run_program("sleeps.py", 1)
    assert not lab.summary().gpus[0].shared


def test_a_name_that_is_not_utf_8_does_not_stop_the_measuring(lab):
    lab.gpus(watts=[200])[0].name = b"\xf8\x95\xa0\x81\x8e"
    lab.run_program("sleeps.py", 5)
    (gpu,) = lab.summary().gpus
    assert (gpu.name, gpu.mean_power_W) == ("NVIDIA GPU", pytest.approx(200, rel=0.05))


@pytest.mark.parametrize(
    ("has_sensor", "visible", "expected"),
    [
        ([True], "0", (None, 100)),
        ([False, True, False, True], "0", (None, None)),
        ([False, True, False, True], "2", (1, 200)),
    ],
    ids=["a lone die", "the second die of another job's card", "dies 1 to 4"],
)
def test_an_mi250s_dies_are_paired_by_their_sensors(lab, has_sensor, visible, expected):
    boards = lab.gpus(len(has_sensor), "amd", watts=[100, 200, 300, 400])
    for board, has_own in zip(boards, has_sensor, strict=True):
        board.name, board.faults = b"AMD Instinct MI250X", Fault.NONE if has_own else Fault.NO_POWER | Fault.NO_ENERGY
    lab.run_program("sleeps.py", 1.5, HIP_VISIBLE_DEVICES=visible)
    (gpu,), sensor = lab.summary().gpus, lab.recording().calls[0].last("device")["sensor_uuid"]
    assert gpu.shared
    assert (sensor and int(sensor[-1]), gpu.mean_power_W and round(gpu.mean_power_W, -2)) == expected


def test_a_partition_has_its_own_utilisation(lab):
    boards = lab.gpus(2, "amd", watts=[500, 500])
    boards[1].faults, boards[1].step[0].util = Fault.PARTITION, 20
    lab.run_program("sleeps.py", 1, HIP_VISIBLE_DEVICES=1)
    assert lab.summary().gpus[0].utilization_percent == pytest.approx(20)


def test_current_readings_do_not_spoil_the_counter(lab):
    (board,) = lab.gpus(card="geforce")
    lab.run_program("asks_at_each_step.py")
    assert 1 <= board.counter_reads <= 8
