"""CUDA's and ROCm's rules for which devices a process sees."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from itwin_profile.backends.visibility import cuda_visible, rocm_visible
from tests.support.lab import nvidia_uuid

UUIDS = [nvidia_uuid(index) for index in range(4)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [0, 1, 2, 3]), ("", []), ("-1", []), ("2,1", [2, 1]), ("0,2,-1,1", [0, 2]), ("0,0", []), ("1,9,2", [1]),
        ("1gpu2, 2x", [1, 2]), (UUIDS[3], [3]), ("GPU-a2,GPU-a1", [2, 1]), ("GPU-a", []), ("0,GPU-a1", [0]),
        ("GPU-a1,0", [1]),
    ],
)  # fmt: skip
def test_cudas_rules(value, expected):
    assert cuda_visible(value, UUIDS) == expected


ENTRIES = st.lists(
    st.sampled_from(["0", "1", "3", "7", "-1", "", " 2", "GPU-a", "GPU-a1", "MIG-x"]) | st.text(max_size=4)
)


@given(ENTRIES, ENTRIES)
def test_any_value_selects_distinct_devices_and_hip_only_narrows(rocr, hip):
    rocr, hip = ",".join(rocr), ",".join(hip)
    narrowed = rocm_visible({"ROCR_VISIBLE_DEVICES": rocr, "HIP_VISIBLE_DEVICES": hip}, UUIDS)
    for chosen in (cuda_visible(rocr, UUIDS), narrowed):
        assert len(chosen) == len(set(chosen) & set(range(4)))
    assert set(narrowed) <= set(rocm_visible({"ROCR_VISIBLE_DEVICES": rocr}, UUIDS))


@given(st.permutations(range(4)), st.integers(1, 4))
def test_indices_and_uuids_select_alike(order, count):
    chosen = list(order[:count])
    assert cuda_visible(",".join(map(str, chosen)), UUIDS) == chosen
    assert cuda_visible(",".join(UUIDS[index] for index in chosen), UUIDS) == chosen
