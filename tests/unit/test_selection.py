"""Whose a GPU is, from what torch and the driver say."""

import uuid

import pytest

from itwin_profile.backends.base import Device
from itwin_profile.backends.selection import TorchDevice, foreign_pids, match_torch_device


def test_rocm_torchs_uuid_is_the_hex_of_the_serial_number():
    devices = [Device(f"uuid-{n}", "MI300X", n, instance_uuid=f"GPU-b{n}00000000abcdef") for n in range(3)]
    wanted = TorchDevice(0, str(uuid.UUID(bytes=b"b200000000abcdef")), None)
    assert match_torch_device(wanted, devices, []) == devices[2]


@pytest.mark.parametrize(
    ("listed", "job_processes", "expected"),
    [([900], 1, []), ([900, 901], 1, [900, 901]), ([900, 901], 2, []), ([10, 900], 1, [900]), ([1, 900], 1, [1])],
    ids=["ours under the host's id", "one too many", "two ranks", "we are listed too", "one that we can see"],
)
def test_a_host_pid_in_a_container_may_be_our_own(listed, job_processes, expected):
    assert foreign_pids(listed, own={10}, visible={1, 10}, job_processes=job_processes) == expected
