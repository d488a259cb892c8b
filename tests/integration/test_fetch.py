"""`fetch`, and the reading of Prometheus beneath it, on a history of dcgm-exporter's updates every 30 s."""

import base64
import json
import re
import time
from contextlib import closing
from datetime import datetime, timezone

import numpy as np
import pytest

from itwin_profile.analysis.summary import summarize
from itwin_profile.backends.dcgm.prometheus import PASSWORD_VARIABLE, TOKEN_VARIABLE, PrometheusError
from itwin_profile.errors import ProfileError
from itwin_profile.recording.reader import open_recording
from itwin_profile.sampler.dcgm.importer import PrometheusImporter
from itwin_profile.settings import Settings
from tests.support.prometheus import (
    ENERGY,
    ENGINE,
    GPU,
    POWER,
    UTILIZATION,
    Gateway,
    PrometheusServer,
    make_certificate,
    scrapes,
)

T0 = int(time.time()) // 60 * 60 - 9 * 3600
LONG_S = 4 * 3600
ODD_NAME = 'we"ird\\(po|d)+'
A = GPU("GPU-a", "a.b", 280)
B = GPU("GPU-b", "helm", 350, 100, 200, {"Hostname": "node-2"})
LONG = GPU("GPU-long", "long", 300, 100, 3000, {"Hostname": "node-long"})
RENAMED = {
    "pod": "dcgm-exporter-x",
    "namespace": "gpu-operator",
    "exported_pod": "helm",
    "exported_namespace": "vision",
}


def mig(pod, instance, activity):
    labels = {"GPU_I_ID": instance, "GPU_I_PROFILE": "1g.10gb", "namespace": "mig", "Hostname": "node-mig"}
    return GPU("GPU-mig", pod, 200, labels=labels, overrides={UTILIZATION: None, ENGINE: activity})


def history():
    def elsewhere(uuid, pod, watts=280, labels=(), **more):
        return GPU(uuid, pod, watts, labels={"Hostname": "node-3", "namespace": "other", **dict(labels)}, **more)

    B.labels.update(RENAMED)
    steady = [
        A,
        B,
        GPU("GPU-c", "axb", 500, labels={"gpu": "1"}),
        elsewhere("GPU-odd", ODD_NAME),
        elsewhere("", "legacy", labels={"uuid": "GPU-legacy", "Hostname": "", "hostname": "node-4"}),
        elsewhere("GPU-old", "old", overrides={ENERGY: None, ENGINE: None}),
        elsewhere("GPU-nan", "nan", overrides={ENERGY: "NaN", POWER: "NaN", "DCGM_FI_DEV_GPU_TEMP": 0x7FFFFFF0}),
        elsewhere("GPU-t1", "twin"),
        elsewhere("GPU-t2", "twin", labels={"namespace": "another"}),
        elsewhere("GPU-frozen", "frozen", frozen_at=T0 - 1000),
        elsewhere("GPU-sliced", "slice-1"),
        elsewhere("GPU-sliced", "slice-2"),
        mig("mig-1", "3", 0.2),
        mig("mig-1", "4", 0.6),
        mig("mig-2", "5", 0.9),
    ]
    samples = [each for gpu in steady for each in scrapes(gpu, T0 - 120, T0 + 600)]
    for gpu in (elsewhere("GPU-gap", "gap"), elsewhere("GPU-gap2", "gap-no-counter", overrides={ENERGY: None})):
        samples += scrapes(gpu, T0, T0 + 180) + scrapes(gpu, T0 + 420, T0 + 600)
    away = elsewhere("GPU-away", "away")
    samples += scrapes(away, T0, T0 + 120) + scrapes(away, T0 + 3000, T0 + 3120)
    samples += scrapes(elsewhere("GPU-reset", "reset"), T0, T0 + 285)
    samples += scrapes(elsewhere("GPU-reset", "reset", 281), T0 + 300, T0 + 600)
    return samples + [each for each in scrapes(LONG, T0, T0 + LONG_S, 1) if each[0].startswith((ENERGY, POWER))]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    # An hour of the long job is more than this server lets one query load.
    server = PrometheusServer(tmp_path_factory.mktemp("prometheus"), "--query.max-samples=5000")
    yield server.backfill(history()).start()
    server.stop()


@pytest.fixture
def fetch(prometheus, tmp_path):
    """Returns the summary, or None if nothing was recorded."""

    def fetch(since=T0, until=T0 + 600, prometheus_url=prometheus.url, **settings):
        checked = Settings.resolve({"prometheus_url": prometheus_url, "savedir": tmp_path, **settings})
        transcript = PrometheusImporter(checked, since, print)
        transcript.extend(until)
        transcript.close()
        fetch.recording = None if transcript.is_empty else open_recording(transcript.folder)
        return fetch.recording and summarize(fetch.recording)

    return fetch


def test_280_W_for_60_s_is_16800_J(fetch):
    summary = fetch(until=T0 + 60, pods="a.b")
    assert summary.gpu_energy_J == pytest.approx(16_800)
    assert (summary.gpus[0].energy_method, summary.gpus[0].coverage, summary.complete) == ("counter", 1.0, True)
    assert summary.gpu_utilization_percent == pytest.approx(56)  # the engine's 0.56, and not GPU_UTIL's 99
    row = fetch.recording.calls[0].rows()[0]
    assert (row["memory_used_MiB"], row["temperature_C"]) == (28_000, 61)
    assert (row["tensor_activity_percent"], row["dram_activity_percent"]) == (25, 12.5)


def test_a_scrape_that_repeats_an_update_is_no_sample_even_at_the_start_of_the_range(fetch):
    summary = fetch(T0 + 10, T0 + 140, pods="helm")
    call = fetch.recording.calls[0]
    rows = call.rows()[~np.isnan(call.rows()["power_W"])]
    assert list(call.start.unix_time + rows["elapsed_s"] - rows["age_s"] - T0) == [60, 90, 120]
    assert summary.gpu_energy_J == pytest.approx(B.joules_at(T0 + 120) - B.joules_at(T0 + 30))
    assert datetime.fromtimestamp(T0 + 30, timezone.utc).strftime("%H:%M:%S") in summary.quality[0]


@pytest.mark.parametrize(
    ("selectors", "uuids"),
    [
        ({"pods": ["a.b", "helm"]}, ["GPU-a", "GPU-b"]),
        ({"pods": ODD_NAME}, ["GPU-odd"]),
        ({"pods": "dcgm-exporter-x"}, []),
        ({"pods": ".*"}, []),
        ({"namespace": "vision"}, ["GPU-b"]),
        ({"namespace": "another", "pods": "twin"}, ["GPU-t2"]),
        ({"node_names": "node-1,node-4"}, ["GPU-a", "GPU-c", "GPU-legacy"]),
        ({"gpu_uuids": ["GPU-c", "GPU-legacy"]}, ["GPU-c", "GPU-legacy"]),
        ({"pods": "frozen"}, []),
    ],
)
def test_selection(fetch, selectors, uuids):
    summary = fetch(until=T0 + 60, **selectors)
    assert [gpu.uuid for gpu in (summary.gpus if summary else [])] == uuids


def test_the_default_is_this_pod(fetch, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "axb")
    for name in ("POD_NAME", "LIGHTNING_POD_NAME", "POD_NAMESPACE"):
        monkeypatch.delenv(name, raising=False)
    assert fetch().gpus[0].uuid == "GPU-c"
    monkeypatch.setenv("POD_NAME", "helm")
    assert fetch().gpus[0].uuid == "GPU-b"
    monkeypatch.setenv("LIGHTNING_POD_NAME", "a.b")
    assert fetch().gpus[0].uuid == "GPU-a"


def test_a_pod_that_is_missing_or_ambiguous_is_named(fetch):
    summary = fetch(pods=["mig-1", "typo"])
    assert not summary.complete
    assert "found no series for pod 'typo'" in summary.quality
    with pytest.raises(ProfileError, match="pod 'twin' is in the namespaces another, other; set namespace"):
        fetch(pods=["twin"])


def test_mig_instances_count_their_gpu_once(fetch):
    (own,) = fetch(pods="mig-1").gpus
    assert (own.utilization_percent, own.peak_memory_MiB) == pytest.approx((40, 40_000))
    (gpu,) = fetch(pods=["mig-1", "mig-2"]).gpus
    assert (gpu.energy_J, gpu.shared, gpu.ranks) == (pytest.approx(200 * 600), True, [0, 1])


def test_a_gpu_that_is_time_sliced_with_an_unselected_pod_is_shared(fetch):
    (gpu,) = fetch(pods="slice-1").gpus
    assert (gpu.energy_J, gpu.shared, gpu.ranks) == (pytest.approx(280 * 600), True, [0])
    assert any("time-sliced" in note and "slice-2" in note for note in gpu.quality)
    assert not fetch(pods="a.b").gpus[0].shared


@pytest.mark.parametrize("status", [400, 422])
def test_a_server_that_refuses_a_regex_on_the_name_is_asked_for_each_metric(fetch, prometheus, status):
    fetch(pods="a.b")
    direct = fetch.recording.calls[0].rows()
    with closing(Gateway(prometheus.url, name_regex_status=status)) as gateway:
        assert fetch(prometheus_url=gateway.url, pods="a.b").gpu_energy_J == pytest.approx(280 * 600)
    assert fetch.recording.calls[0].rows().tobytes() == direct.tobytes()
    refused, *later = gateway.queries
    assert not [query for query in later if "__name__=~" in query]
    asked = [re.search(r'__name__="(\w+)"', query)[1] for query in later if ",pod=~" in query]
    assert sorted(asked) == sorted(re.findall(r"DCGM_\w+", refused))


def test_without_a_counter_power_is_integrated(fetch):
    (gpu,) = fetch(pods="old").gpus
    assert (gpu.energy_J, gpu.energy_method, gpu.utilization_percent) == (pytest.approx(280 * 600), "integrated", 99)


def test_nan_and_blanks_are_absent_and_explained(fetch):
    (gpu,) = fetch(pods="nan").gpus
    assert (gpu.energy_J, gpu.utilization_percent) == (None, pytest.approx(56))
    assert "GPU 0 gives no energy, power, temperature (the exporter's value is NaN or blank)" in gpu.quality
    assert np.isnan(fetch.recording.calls[0].rows()["temperature_C"]).all()


@pytest.mark.parametrize(("pod", "covered_s"), [("gap", 600), ("gap-no-counter", 360), ("away", 240)])
def test_only_a_counter_bridges_a_gap_and_only_a_short_one(fetch, pod, covered_s):
    (gpu,) = fetch(until=T0 + 3600, pods=pod).gpus
    assert gpu.energy_J == pytest.approx(280 * covered_s)
    assert gpu.coverage == pytest.approx(covered_s / gpu.duration_s, abs=1e-3)
    assert len(gpu.gaps) == 1


def test_a_counter_that_jumps_is_not_believed(fetch):
    (gpu,) = fetch(pods="reset").gpus
    assert (gpu.energy_J, gpu.energy_method) == (pytest.approx(280.5 * 600, rel=1e-3), "mixed")


def test_a_range_beyond_the_servers_limits_comes_in_pages(fetch):
    summary = fetch(until=T0 + LONG_S, pods="long")  # 14,401 points in each series
    assert summary.gpu_energy_J == pytest.approx(LONG.joules_at(T0 + LONG_S) - LONG.joules_at(T0))
    assert np.count_nonzero(fetch.recording.calls[0].rows()["covered_s"]) == LONG_S // 30


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((502, {}, b"<html><h1>Bad Gateway</h1></html>"), "HTTP 502 with a web page, not JSON"),
        ((200, {}, b"<!doctype html><title>Sign in</title>"), "HTTP 200 with a web page"),
        ((503, {}, b'{"status":"error","error":"query timed out"}'), "HTTP 503: query timed out"),
        ((200, {}, b'{"status":"success","data":[]}'), "JSON that is not a query's result"),
        ((302, {"Location": "/login"}, b""), "perhaps to a login page"),
        ((403, {}, b""), "refused access"),
        ("hang", "did not answer in 0.5 s"),
    ],
)
def test_each_fault_has_its_own_message(fetch, prometheus, fault, message):
    with closing(Gateway(prometheus.url)) as gateway, pytest.raises(PrometheusError, match=message):
        gateway.fault = fault
        fetch(prometheus_url=gateway.url, pods="a.b", prometheus_timeout=0.5 if fault == "hang" else 60)


def test_a_token_and_a_ca_file(fetch, prometheus, tmp_path, monkeypatch):
    certificate, token_file = make_certificate(tmp_path), tmp_path / "token"
    token_file.write_text("from-the-file\n")
    monkeypatch.setenv(TOKEN_VARIABLE, "from-the-environment")
    with closing(Gateway(prometheus.url, "Bearer from-the-environment", certificate)) as gateway:
        with pytest.raises(PrometheusError, match="is not trusted .* set prometheus_ca_file"):
            fetch(prometheus_url=gateway.url, pods="a.b")
        trusting = {"prometheus_url": gateway.url, "pods": "a.b", "prometheus_ca_file": certificate}
        assert fetch(**trusting).complete
        gateway.authorization = "Bearer from-the-file"
        assert fetch(**trusting, prometheus_token_file=token_file).complete
        gateway.fault = (400, {}, b'{"message": "bad header: Bearer from-the-file"}')
        with pytest.raises(PrometheusError, match=r"bad header: Bearer \*\*\*$"):
            fetch(**trusting, prometheus_token_file=token_file)


def test_summary_report_and_sync_work_on_a_job_that_was_never_instrumented(lab, store, prometheus):
    lab.env[PASSWORD_VARIABLE] = "open-sesame"
    with closing(Gateway(prometheus.url, f"Basic {base64.b64encode(b'me:open-sesame').decode()}")) as gateway:
        flags = ["--prometheus-url", gateway.url, "--prometheus-username", "me", "--pod", "a.b", "--pod", "helm"]
        folder = lab.cli("fetch", *flags, "--since", T0, "--until", T0 + 600).stdout.strip()
    true_J = sum(gpu.joules_at(T0 + 600) - gpu.joules_at(T0) for gpu in (A, B))
    assert json.loads(lab.cli("summary", folder, "--json").stdout)["gpu_energy_J"] == pytest.approx(true_J)
    assert lab.recording().calls[0].start.settings.pods == ("a.b", "helm")
    lab.cli("report", "-o", "report.html")
    assert "GPU idle 37% of the run" in (lab.folder / "report.html").read_text()
    lab.cli("sync")
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(true_J)
    powers = store.history(store.workers()[0], "gpu_power_W")
    assert [(each.step, each.timestamp) for each in powers] == [(30 * n, 1000 * (T0 + 30 * n + 30)) for n in range(20)]
    assert not [path for path in lab.folder.rglob("*") if path.is_file() and b"open-sesame" in path.read_bytes()]


def test_the_command_says_what_went_wrong_and_leaves_nothing(lab, prometheus):
    flags = ["fetch", "--prometheus-url", prometheus.url, "--since", T0, "--pod"]
    assert "no dcgm-exporter series for pod 'nobody' in that range" in lab.cli(*flags, "nobody", exit_code=1).stderr
    assert "before --until" in lab.cli(*flags, "a.b", "--until", T0, exit_code=2).stderr
    assert not lab.savedir.exists()
    lab.cli(*flags, "a.b", "--job-id", "once")
    assert "exists already" in lab.cli(*flags, "a.b", "--job-id", "once", exit_code=2).stderr
