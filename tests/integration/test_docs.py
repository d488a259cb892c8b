"""The manual's examples run."""

import ast
import re
import sys

import pytest

from tests.support.docs import blocks

EXAMPLES = {named[1]: block for block in blocks("python") if (named := re.match(r"# (\w+\.py)\n", block))}


def run_example(lab, name):
    patient = {"ITWIN_PROFILE_START_TIMEOUT": 60, "ITWIN_PROFILE_FLUSH_TIMEOUT": 150}
    return lab.spawn(sys.executable, lab.write(name, EXAMPLES[name]), **patient).finish()


# What each prints on a GPU that draws 200 W, and whose readings are off by up to 2%
PRINTS = {
    "decorated.py": r"2\.\d s, [34]\d\d J of GPU energy",
    "monitored.py": r"[34]\d\d\.\d+ GPU idle 20%",
    "readings.py": r"(?s)'gpu_power_W': (19[6-9]|20[0-4])\.\d.*Simulated NVIDIA H100.*\n[12]\d\d\.\d+ 2\d\d\.\d+",
    "my_trainer.py": r"step 1\] lr=0.001",
    "own_logging.py": r"(?s)loss=0.25.*labels saved",
    "phases.py": r"epoch/validation 0\.\d+ \d+\.\d+",
}


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - {"jsonl_logger.py", "acme_backend.py", "read_samples.py"}))
def test_example(lab, store, name):
    lab.gpus(watts=[200])
    result = run_example(lab, name)
    assert re.search(PRINTS[name], result.stdout + result.stderr)


def test_the_logger_gets_samples_and_the_format_can_be_read_by_hand(lab):
    lab.gpus(watts=[200])
    run_example(lab, "jsonl_logger.py")
    assert '{"step": 0, "gpu_power_W": ' in (lab.folder / "rank-0.jsonl").read_text()
    first_W = re.search(r"samples\.bin \[ *([\d.]+)", run_example(lab, "read_samples.py").stdout)[1]
    assert float(first_W) == pytest.approx(200, rel=0.1)


def test_the_backend_is_found_by_its_entry_point(lab):
    lab.write("acme_backend.py", EXAMPLES["acme_backend.py"].replace("/sys/class/acme", str(lab.folder / "devices")))
    lab.write("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    lab.write("acme-1.dist-info/entry_points.txt", "[itwin_profile.backends]\nacme = acme_backend:AcmeBackend\n")
    lab.write("devices/0/busy_percent", "50")
    lab.write("devices/0/power_W", "100")
    lab.env["ITWIN_PROFILE_BACKEND"] = "acme"
    run_example(lab, "monitored.py")
    (gpu,) = lab.summary().gpus
    assert (gpu.energy_method, gpu.mean_power_W) == ("integrated", pytest.approx(100))


def test_fragments_parse_and_what_they_import_exists(lab):
    nodes = [node for block in blocks("python") for node in ast.walk(ast.parse(block))]
    imports = {ast.unparse(node) for node in nodes if isinstance(node, ast.ImportFrom) and "itwin" in node.module}
    assert len(imports) > 10
    lab.run("\n".join(sorted(imports)))
