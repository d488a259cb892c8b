"""Training with `backend="dcgm"`, while a real Prometheus scrapes simulated GPUs."""

import os
import signal
from contextlib import closing

import numpy as np
import pytest

from itwin_profile.backends import open_backend
from itwin_profile.errors import NoGPUError
from itwin_profile.recording.reader import read_streams
from itwin_profile.settings import Settings
from tests.support.prometheus import ENERGY, GPU, Exporter, Gateway, PrometheusServer
from tests.support.waiting import wait_until

GPUS = {
    "GPU-a": GPU("GPU-a", "a.b", 280, 40),
    "GPU-b": GPU("GPU-b", "helm", 350, 40),
    "GPU-c": GPU("GPU-c", "axb", 500),
    "GPU-r0": GPU("GPU-r0", "ranks", 100),
    "GPU-r1": GPU("GPU-r1", "ranks", 200, labels={"gpu": "1"}),
    "GPU-f": GPU("GPU-f", "freezes"),
}
TRAIN = "dcgm/train.py"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes whose exporters do not keep time with each other. The second is scraped as the Helm chart does it."""
    first, second = Exporter(gpu for gpu in GPUS.values() if gpu.pod != "helm"), Exporter([GPUS["GPU-b"]], 0.7)
    server = PrometheusServer(tmp_path_factory.mktemp("prometheus"))
    server.scrape([first.port]).scrape([second.port], pod="dcgm-exporter-x", namespace="gpu-operator").start()
    with closing(first), closing(second):
        wait_until(lambda: len(server.query(ENERGY)) == len(GPUS), "the first scrapes")
        yield server
    server.stop()


@pytest.fixture
def prometheus(cluster, lab):
    lab.env["ITWIN_PROFILE_PROMETHEUS_URL"] = cluster.url
    return cluster


def points(lab):
    path = lab.folder / "points.txt"
    return [tuple(map(float, line.split())) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for_more_points(lab, more=3):
    count = len(points(lab))
    wait_until(lambda: len(points(lab)) >= count + more, "more points")


def finish(lab, process):
    (lab.folder / "stop").touch()
    assert process.finish().told["result"] == "trained"
    return lab.summary()


def covered_span(call, device):
    """In Unix time, from the recording's rows."""
    rows = call.rows()
    rows = rows[(rows["device"] == device) & (rows["covered_s"] > 0)]
    times = call.start.unix_time + (rows["elapsed_s"] - rows["age_s"])
    return times[0] - float(rows["covered_s"][0]), times[-1]


def assert_energy_is_true(lab):
    """A scrape's time is later than the update's, by more on a loaded machine. So this wants a span of 10 s."""
    call, summary = lab.recording().calls[0], lab.summary()
    numbers = {event["uuid"]: event["number"] for event in call.events("device")}
    for gpu in summary.gpus:
        start, end = covered_span(call, numbers[gpu.uuid])
        assert call.start.unix_time <= start + 1e-3 < end <= call.ended_at
        true_J = GPUS[gpu.uuid].joules_at(end) - GPUS[gpu.uuid].joules_at(start)
        print(f"{gpu.uuid}: {gpu.energy_J:.0f} J, truly {true_J:.0f} J, over {end - start:.1f} s")
        assert gpu.energy_J == pytest.approx(true_J, rel=0.02)
        assert gpu.coverage == pytest.approx((end - start) / gpu.duration_s, abs=0.01)


def wait_for_span(lab, seconds):
    wait_until(lambda: points(lab)[-1][0] - points(lab)[0][0] > 1e3 * seconds, "a longer span")


def test_two_pods_of_three_through_a_restart_of_prometheus_and_one_of_the_sampler(lab, prometheus):
    training = lab.start_program(TRAIN, ITWIN_PROFILE_PODS="a.b,helm")
    wait_for_more_points(lab)
    prometheus.stop()
    try:
        wait_until(lambda: "cannot be reached" in training.stderr, "the warning")
        steps = lab.summary().steps
        wait_until(lambda: lab.summary().steps > steps, "training to go on")
    finally:
        prometheus.start()
    wait_for_more_points(lab, 6)
    os.kill(training.sampler().pid, signal.SIGKILL)
    wait_for_more_points(lab, 6)
    wait_for_span(lab, 25)
    summary = finish(lab, training)

    assert [gpu.uuid for gpu in summary.gpus] == ["GPU-a", "GPU-b"]
    assert summary.complete and all(gpu.energy_method == "counter" and gpu.gaps for gpu in summary.gpus)
    assert all(any("the energy covers the span from" in note for note in gpu.quality) for gpu in summary.gpus)
    assert_energy_is_true(lab)
    assert np.median([power_W for _, power_W in points(lab)]) == pytest.approx(630, rel=0.25)
    assert (summary.idle, summary.phases[0].gpu_energy_J) == ([], None)
    assert "too short for the sensor" in summary.phases[0].reason


def test_points_have_the_times_of_scrapes_and_a_frozen_exporter_gives_none(lab, prometheus):
    training, gpu = lab.start_program(TRAIN, POD_NAME="freezes"), GPUS["GPU-f"]
    wait_for_more_points(lab, 4)
    gpu.frozen_at = points(lab)[-1][0] / 1e3 + 600
    try:
        wait_until(lambda: "values have stopped changing" in training.stderr, "the warning")
        finish(lab, training)
    finally:
        gpu.frozen_at = None
    (stored,) = prometheus.query(f'{ENERGY}{{pod="freezes"}}[10m]')
    first_scrapes_ms = {value: 1e3 * at for at, value in reversed(stored["values"])}.values()
    times_ms = [at for at, _ in points(lab)]
    assert len(set(times_ms)) == len(times_ms)
    assert all(min(abs(at - scrape) for scrape in first_scrapes_ms) <= 20 for at in times_ms)


def test_sampling_goes_on_through_each_fault(lab, prometheus):
    faults = {
        "with a web page": (502, {}, b"<html>Bad Gateway</html>"),
        "HTTP 422: out of memory": (422, {}, b'{"status":"error","error":"out of memory"}'),
        "has no dcgm-exporter series for pod 'a.b'": (200, {}, b'{"status":"success","data":{"result":[]}}'),
        "did not answer in 1 s": "hang",
    }
    with closing(Gateway(prometheus.url, "Bearer s3cr3t-t0ken")) as gateway:
        gateway.fault = faults["with a web page"]
        settings = {"PROMETHEUS_URL": gateway.url, "PROMETHEUS_TOKEN": "s3cr3t-t0ken", "PROMETHEUS_TIMEOUT": 1}
        training = lab.start_program(
            TRAIN, POD_NAME="a.b", **{f"ITWIN_PROFILE_{key}": each for key, each in settings.items()}
        )
        for message, gateway.fault in faults.items():
            wait_until(lambda: message in training.stderr, message)  # noqa: B023
        gateway.fault = None
        wait_for_more_points(lab)
        gateway.fault = "hang"  # Nor does the end of training wait for it.
        summary = finish(lab, training)
    call = lab.recording().calls[0]
    assert covered_span(call, 0)[0] < call.start.unix_time + 3  # Prometheus had kept what could not be asked for.
    assert all(any(message in note for note in summary.quality) for message in faults)
    assert not [path for path in lab.folder.rglob("*") if path.is_file() and b"s3cr3t-t0ken" in path.read_bytes()]


def test_ranks_in_one_pod_take_a_gpu_each_and_torch_corrects_the_guess(lab, prometheus):
    def owners():
        gpus = lab.summary().gpus if any(lab.savedir.glob("*/rank-00001/*.bin")) else []
        return {gpu.uuid: gpu.ranks for gpu in gpus if gpu.energy_J}

    ranks = lab.start_ranks("dcgm/crossed_ranks.py", 2, POD_NAME="ranks")
    wait_until(lambda: owners() == {"GPU-r0": [0], "GPU-r1": [1]}, "a GPU for each rank")
    (lab.folder / "cuda").touch()
    wait_until(lambda: owners() == {"GPU-r0": [1], "GPU-r1": [0]}, "the correction")
    (lab.folder / "stop").touch()
    for rank in ranks:
        rank.finish()
    for call in read_streams(lab.recording().folder):
        assert covered_span(call, 1)[0] < call.start.unix_time + 3


def test_a_missing_url_is_refused_before_training(lab):
    assert "prometheus_url is not set" in lab.run_program(TRAIN, exit_code=1).stderr
    assert not lab.savedir.exists()


def test_current_readings_and_doctor(lab, prometheus):
    settings = {"backend": "dcgm", "prometheus_url": prometheus.url}
    backend = open_backend(Settings.resolve({**settings, "pods": "axb"}))
    (device,) = backend.visible_devices()
    assert backend.get_gpu_power_usage(backend.get_handle_by_id(0)) == 500
    assert (backend.read(device).utilization_percent, backend.read_status(device).temperature_C) == (100, 61)
    with pytest.raises(NoGPUError, match="no dcgm-exporter series for pod 'nobody'"):
        open_backend(Settings.resolve({**settings, "pods": "nobody"}))
    assert "GPU-c" in lab.cli("doctor", "--backend", "dcgm", POD_NAME="axb").stdout
