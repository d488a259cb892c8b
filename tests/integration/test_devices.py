"""Which GPU is measured, and that each counts once. Every board draws a wattage of its own."""

import json
import shutil
import sysconfig
import venv

import pytest

from tests.simgpu.simgpu import Fault
from tests.support.lab import PROGRAMS, ROOT, nvidia_uuid

WATTS = [100, 200, 300, 400]
UUIDS = [nvidia_uuid(index) for index in range(4)]
MEASURE = "devices/measure.py"


def powers(summary):
    return {tuple(gpu.ranks): round(gpu.mean_power_W, -2) for gpu in summary.gpus if gpu.mean_power_W}


@pytest.mark.parametrize(
    ("env", "index"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2"}, 2),
        ({}, 0),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a3"}, 3),
        ({"CUDA_VISIBLE_DEVICES": "0,2,-1,1", "RANK": 1, "LOCAL_RANK": 1, "SLURM_JOB_ID": 1}, 2),
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_PROCID": 3, "SLURM_LOCALID": 3, "SLURM_NTASKS": 4}, 1),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None),
        ({"CUDA_VISIBLE_DEVICES": "MIG-nonsense"}, None),
    ],
)
def test_visible_devices_choose_the_gpu(lab, env, index):
    lab.gpus(4, watts=WATTS)
    result = lab.run_program(MEASURE, **env)
    gpus = [(gpu.uuid, round(gpu.mean_power_W, -2)) for gpu in lab.summary().gpus]
    assert gpus == ([] if index is None else [(UUIDS[index], WATTS[index])])
    assert ("CUDA_VISIBLE_DEVICES=" in result.stderr) == (index is None)


def test_ranks_follow_the_order_of_the_variable(lab):
    lab.gpus(4, watts=WATTS)
    lab.run_ranks(MEASURE, 2, CUDA_VISIBLE_DEVICES="3,1")
    assert powers(lab.summary()) == {(0,): 400, (1,): 200}


def test_a_lost_neighbour_does_not_shift_the_numbering(lab):
    lab.gpus(4, watts=WATTS)[0].faults = Fault.LOST
    lab.run_program(MEASURE, CUDA_VISIBLE_DEVICES=2)
    assert powers(lab.summary()) == {(0,): 300}


@pytest.mark.parametrize(
    "identity", [{"uuid": UUIDS[2][4:]}, {"pci_domain_id": 0, "pci_bus_id": 0x30, "pci_device_id": 0}]
)
def test_with_mixed_cards_torch_has_the_last_word(lab, identity):
    boards = lab.gpus(4, watts=WATTS)
    boards[2].name = b"A faster card"
    result = lab.run_program("devices/starts_cuda_late.py", json.dumps(identity), CUDA_VISIBLE_DEVICES=0)
    (gpu,) = lab.summary().gpus
    assert "is a guess until CUDA is up" in result.stderr
    assert gpu.uuid == UUIDS[2]
    assert gpu.energy_J == pytest.approx(result.told["true_J"], rel=0.05)  # from the start of the call
    assert not any("guess" in note for note in gpu.quality)


def test_a_process_on_several_gpus_has_them_all_measured(lab):
    lab.gpus(4, watts=WATTS)
    told = lab.run_program("devices/uses_two_gpus.py").told
    assert [gpu.uuid for gpu in lab.summary().gpus] == [UUIDS[1], UUIDS[3]]
    assert [told[key] for key in ("gpu_power_W", "gpu1/gpu_power_W", "gpu3/gpu_power_W")] == pytest.approx(
        [600, 200, 400], rel=0.1
    )
    assert (told["gpu_utilization_percent"], told["gpu_memory_used_MiB"]) == (80, 2048)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_without_torch_the_drivers_process_list_tells(lab, vendor):
    lab.gpus(4, vendor, watts=WATTS)
    lab.run_program("devices/listed_by_the_driver.py")
    (gpu,) = lab.summary().gpus
    assert (round(gpu.mean_power_W, -2), gpu.shared) == (200, False)


def test_amd_indices_are_translated_through_hip_id(lab):
    boards = lab.gpus(4, "amd", watts=WATTS)
    for board, hip_id in zip(boards, [1, 3, 0, 2], strict=True):
        board.hip_id = hip_id
    result = lab.run_program(MEASURE, ROCR_VISIBLE_DEVICES="1,2,3", HIP_VISIBLE_DEVICES="1")
    assert powers(lab.summary()) == {(0,): 400}
    assert result.stdout == ""


def test_eight_ranks_on_eight_gpus_draw_eight_times_the_power(lab):
    lab.gpus(8, watts=[100] * 8)
    lab.run_ranks(MEASURE, 8, SECONDS=7)
    summary = lab.summary()
    assert sum(gpu.mean_power_W for gpu in summary.gpus) == pytest.approx(800, rel=0.03)
    assert summary.gpu_energy_J == pytest.approx(100 * summary.gpu_hours * 3600, rel=0.03)
    assert summary.complete
    assert not summary.findings


def test_two_ranks_on_one_gpu_count_it_once(lab):
    lab.gpus(1, watts=[100])
    lab.run_ranks(MEASURE, 2, SECONDS=7)
    summary = lab.summary()
    assert [(gpu.ranks, gpu.shared) for gpu in summary.gpus] == [([0, 1], True)]
    assert summary.gpu_energy_J == pytest.approx(100 * summary.duration_s, rel=0.03)


def test_two_mig_slices_count_their_board_once(lab):
    lab.gpus(2, watts=[100, 300])[1].faults = Fault.MIG
    spellings = ["MIG-a1000001-5157-4e56-8000-000000000001", f"MIG-{UUIDS[1]}/2/0"]
    lab.run_ranks("devices/own_device.py", 2, *spellings, SECONDS=7)
    summary = lab.summary()
    (gpu,) = summary.gpus
    assert (gpu.uuid, gpu.ranks, gpu.shared, gpu.utilization_percent) == (UUIDS[1], [0, 1], True, None)
    assert summary.gpu_energy_J == pytest.approx(300 * summary.duration_s, rel=0.03)
    assert len({call.last("device")["instance_uuid"] for call in lab.recording().calls}) == 2


@pytest.mark.parametrize(("percent", "expected"), [(80, 80), (0, None)], ids=["working", "stuck at 0"])
def test_a_mig_slice_gets_its_utilisation_from_gpm_on_request(lab, percent, expected):
    (board,) = lab.gpus(watts=[300])
    board.faults, board.step[0].util = Fault.MIG, percent
    lab.run_program(MEASURE, SECONDS=3, CUDA_VISIBLE_DEVICES=f"MIG-{UUIDS[0]}/1/0", ITWIN_PROFILE_EXTRA_METRICS=1)
    assert lab.summary().gpu_utilization_percent == pytest.approx(expected, abs=1)


def test_a_script_without_torch_that_sets_its_visible_gpu_gets_that_one(lab):
    lab.gpus(2)
    lab.cli("run", "--offline", PROGRAMS / "devices/picks_its_gpu.py")
    summary = lab.summary()
    assert ([gpu.uuid for gpu in summary.gpus], summary.idle_s) == ([UUIDS[1]], pytest.approx(2, abs=1))
    assert "unused_gpu" not in [finding.kind for finding in summary.findings]


def test_the_sampler_finds_libraries_that_are_outside_the_packages_venv(lab):
    lab.gpus(watts=[200])
    venv.create(lab.folder / "venv", system_site_packages=True)
    (own,) = lab.folder.glob("venv/lib/*/site-packages")
    shutil.copy(ROOT / "itwin_profile.pth", own)
    lab.write(f"user/lib/{own.parent.name}/site-packages/libraries.pth", sysconfig.get_path("purelib"))
    command = ["--", lab.folder / "venv/bin/python", lab.write("train.py", "import time; time.sleep(2)")]
    said = lab.cli("run", "--offline", *command, PYTHONUSERBASE=lab.folder / "user").stderr
    assert "no GPU" not in said and "not measured" not in said
    assert powers(lab.summary()) == {(0,): 200}
    assert lab.summary().time_spent[0].location == "train.py:1"


@pytest.mark.parametrize(
    ("name", "second"), [(b"AMD Instinct MI250X", Fault.NO_POWER | Fault.NO_ENERGY), (b"MI300X", Fault.PARTITION)]
)
def test_amd_devices_with_one_sensor_count_it_once(lab, name, second):
    boards = lab.gpus(2, "amd", watts=[500, 500])
    boards[0].name = boards[1].name = name
    boards[1].faults = second
    lab.run_ranks(MEASURE, 2, SECONDS=7)
    summary = lab.summary()
    assert [(gpu.energy_J is None, gpu.shared, gpu.utilization_percent) for gpu in summary.gpus] == [
        (False, True, pytest.approx(80)),
        (True, True, pytest.approx(80)),
    ]
    assert summary.gpu_energy_J == pytest.approx(500 * summary.duration_s, rel=0.03)


def test_another_users_process_marks_the_figure_as_shared(lab):
    lab.gpus(watts=[200])[0].pid = 1
    lab.run_program(MEASURE)
    (gpu,) = lab.summary().gpus
    assert gpu.shared
    assert "other processes on it (pid 1)" in gpu.quality[0]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_backends_have_itwinais_methods(lab, vendor):
    noise = lab.gpus(4, vendor, watts=WATTS)[0].card.noise
    told = lab.run_program("devices/itwinais_methods.py", CUDA_VISIBLE_DEVICES="3,1").told
    library = {"nvidia": "pynvml", "amd": "amdsmi"}[vendor]
    readings = [pytest.approx(400, rel=noise), pytest.approx(200, rel=noise), 80]
    assert told == {"type": vendor, "library": library, "ids": [3, 1], "readings": readings}


def test_a_plug_in_needs_only_itwinais_methods(lab):
    lab.write("plug-1.0.dist-info/METADATA", "Name: plug\nVersion: 1.0\n")
    lab.write("plug-1.0.dist-info/entry_points.txt", "[itwin_profile.backends]\nacme = acme:AcmeBackend\n")
    lab.copy_program("devices/acme.py", "acme.py")
    lab.env["PYTHONPATH"] += f":{lab.folder}"
    lab.run_program(MEASURE, ITWIN_PROFILE_BACKEND="acme")
    (gpu,) = lab.summary().gpus
    assert (gpu.energy_method, gpu.mean_power_W) == ("integrated", pytest.approx(100))
    assert "Did you mean 'acme'?" in lab.run_program(MEASURE, exit_code=1, ITWIN_PROFILE_BACKEND="acne").stderr
