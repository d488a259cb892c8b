"""`PrometheusLogger` under a real Prometheus, which also answers the Grafana dashboard's queries."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from importlib import resources

import pytest

from itwin_profile.loggers import PrometheusLogger
from itwin_profile.loggers.entries import Metrics
from tests.support.programs import free_port, require_program
from tests.support.prometheus import PrometheusServer
from tests.support.waiting import wait_until

TRAIN = "loggers/serves_metrics.py"


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60) as answer:
        return answer.read().decode()


def neighbouring_free_ports():
    while True:
        with ExitStack() as held:
            port = free_port()
            try:
                held.enter_context(socket.create_server(("127.0.0.1", port + 1)))
            except OSError:
                continue
            return [port, port + 1]


def test_two_ranks_are_scraped_and_every_grafana_panel_has_data(lab):
    lab.gpus(2, watts=[200, 300])
    ports, dashboard = neighbouring_free_ports(), resources.files("itwin_profile.loggers") / "grafana-dashboard.json"
    dashboard = json.loads(dashboard.read_text())
    prometheus = PrometheusServer(lab.folder).scrape(ports, every="1s").start()
    try:
        ranks = lab.start_ranks(TRAIN, 2, PORT=ports[0], ITWIN_PROFILE_JOB_ID="job-1")

        def values(expression):
            expression = expression.replace("$job_id", "job-1").replace("$__range", "1h")
            return sorted(float(each["value"][1]) for each in prometheus.query(expression))

        queries = {panel["title"]: panel["targets"][0]["expr"] for panel in dashboard["panels"]}
        wait_until(lambda: values(queries["GPU power by rank"]) == pytest.approx([200, 300], rel=0.05), "both ranks")
        wait_until(lambda: values(queries["Ranks in each phase"]) == [2], "the phase")
        assert [title for title, query in queries.items() if not values(query)] == []
        assert values(queries["GPU utilisation"]) == pytest.approx([0.8], abs=0.02)
        variable = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"])
        assert {each["metric"][variable[2]] for each in prometheus.query(variable[1])} == {"job-1"}

        text = scrape(ports[1])
        assert 'itwin_profile_phase_info{job_id="job-1",phase="epoch/the \\"hard\\" part",rank="1"} 1' in text
        assert "loss" not in text
        lint = subprocess.run(
            [require_program("promtool"), "check", "metrics"], input=text.encode(), capture_output=True
        )
        assert (lint.returncode, lint.stderr) == (0, b"")
        (lab.folder / "stop").touch()
        assert all("is taken" not in rank.finish().stderr for rank in ranks)
        assert 0 < values(queries["GPU energy so far"])[0] <= lab.summary().gpu_energy_J
    finally:
        prometheus.stop()


def test_a_port_that_is_taken_is_passed_over_and_a_silent_sensor_drops_out(capsys):
    def sample(ago_s, **values):
        return Metrics(values, 0, round(1e3 * (time.time() - ago_s)), "time")

    with socket.create_server(("127.0.0.1", 0)) as taken:
        with PrometheusLogger(port=taken.getsockname()[1]).start_logging(rank=3) as logger:
            for ago_s in (301, 300):
                logger.log_metrics(sample(ago_s, gpu_power_W=250, gpu_energy_J=900))
            logger.log_metrics(sample(0, host_memory_used_MiB=2))
            port = int(re.search(r"is taken, so rank 3 serves its metrics on (\d+)", capsys.readouterr().err)[1])
            served = dict(re.findall(r"^itwin_profile_(\w+)\{.*\} (.*)$", scrape(port), re.MULTILINE))
        with pytest.raises(OSError, match="refused"):
            scrape(port)
    assert (float(served["gpu_energy_joules_total"]), float(served["host_memory_used_bytes"])) == (900, 2 << 20)
    assert "gpu_power_watts" not in served
