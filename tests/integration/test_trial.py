"""`trial`, and that its runs can change nothing."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from itwin_profile.launch.trial import sandbox
from tests.support.lab import PROGRAMS, line_of
from tests.support.programs import require_program

QUICK = ("--seconds", 1, "--rounds", 2, "--timeout", 120)


@pytest.fixture(autouse=True)
def namespaces():
    if subprocess.run(
        [require_program("unshare"), "--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "true"]
    ).returncode:
        pytest.skip("a trial needs the right to make namespaces")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "process-" not in path.name}


@pytest.mark.parametrize("tracker", ["file", pytest.param("server", marks=pytest.mark.long)])
def test_a_trial_finds_the_gain_and_leaves_files_and_tracker_alone(lab, empty_store, tracker):
    for name in ("old.pt", "model.pt"):
        lab.write(name, "precious")
    store = shutil.copy(empty_store, lab.folder / "store.db")
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"sqlite:///{store}" if tracker == "file" else f"http://127.0.0.1:{server.getsockname()[1]}"
        before, command = contents(lab.folder), ["python", PROGRAMS / "run/saves_and_logs.py", uri]
        (gain,) = json.loads(lab.cli("trial", *QUICK, "--change", "workers", "--json", "--", *command).stdout)[
            "changes"
        ]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert contents(lab.folder) == before
    assert gain["speedup"] > 1.2
    assert gain["edit"].startswith(line_of("run/saves_and_logs.py", "# loads") + ": num_workers=")
    assert not lab.processes()


TRIES = """
import socket, sys
for name, attempt in [
    ("covered", lambda: open("kept", "w").write("lost")),
    ("other", lambda: open("../other/kept", "w").write("lost")),
    ("socket", lambda: socket.socket(socket.AF_UNIX).connect("../other/database")),
]:
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


@pytest.mark.parametrize("has_privileges", [True, False])
def test_the_sandbox_throws_writes_away_or_refuses_them(tmp_path, has_privileges):
    for name in ("covered", "other", "outbox/layers"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "kept").write_text("precious")
    as_user = [] if has_privileges or os.geteuid() else ["unshare", "--map-user=1000", "--map-group=1000"]
    words = [*as_user, sys.executable, sandbox.__file__, tmp_path / "outbox", tmp_path / "covered", "--"]
    with socket.socket(socket.AF_UNIX) as database:
        database.bind(str(tmp_path / "other/database"))
        database.listen()
        done = subprocess.run([*words, sys.executable, "-c", TRIES], cwd=tmp_path / "covered", capture_output=True)
    assert (done.stdout, done.stderr) == (b"covered\n", b"")
    assert {path.read_text() for path in tmp_path.rglob("kept")} == {"precious"}


def test_without_namespaces_nothing_is_run(lab):
    trial = "itwin-profile trial -- touch ran"
    script = f"echo 0 > /proc/sys/user/max_mnt_namespaces && exec {trial}"  # That limit is the new namespace's own.
    refused = lab.spawn("unshare", "--user", "--map-root-user", "sh", "-c", script).finish(1)
    assert "cannot assure" in refused.stderr
    assert not (lab.folder / "ran").exists()


def test_a_script_with_no_steps_gets_a_reason(lab):
    assert "needs a few seconds of steps" in lab.cli("trial", "--", "python", "-c", "pass", exit_code=1).stderr
