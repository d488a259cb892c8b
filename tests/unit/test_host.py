"""The host's own sensors."""

import os

from itwin_profile.backends.host import HostSource


def test_rapl_counts_packages_once_and_across_a_wrap(tmp_path):
    def zone(name, kind, microjoules):
        (tmp_path / name).mkdir(exist_ok=True)
        for file, text in (("name", kind), ("energy_uj", microjoules), ("max_energy_range_uj", 10_000_000)):
            (tmp_path / name / file).write_text(f"{text}\n")

    zone("intel-rapl:0", "package-0", 9_000_000)
    zone("intel-rapl:1", "package-1", 0)
    zone("intel-rapl:0:0", "core", 0)
    source = HostSource(os.getpid(), tmp_path)
    zone("intel-rapl:0", "package-0", 1_000_000)
    zone("intel-rapl:1", "package-1", 3_000_000)
    zone("intel-rapl:0:0", "core", 1_000_000)
    assert source.read().cpu_energy_J == 5
    assert HostSource(os.getpid(), tmp_path / "none").read().cpu_energy_J is None
