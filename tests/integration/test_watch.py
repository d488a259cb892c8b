"""`summary --watch` beside a running job."""

import signal
import sys

from tests.support.waiting import wait_until


def test_watch_waits_for_a_job_follows_it_and_leaves_its_summary(lab):
    lab.gpus(watts=[200])
    command = (sys.executable, "-m", "itwin_profile", "summary", "--watch")
    watching, interrupted = lab.spawn(*command), lab.spawn(*command, FORCE_COLOR=1, TERM="xterm", COLUMNS=120)
    wait_until(lambda: "Waiting" in watching.stdout, "the first table")
    training = lab.start_program("views/markup_in_a_phase.py")
    wait_until(lambda: "rank 0, GPU 0" in watching.stdout, "the live table")
    wait_until(lambda: interrupted.stdout.count("[red]epoch") >= 2, "a redrawn table")
    interrupted.popen.send_signal(signal.SIGINT)
    assert interrupted.finish().stderr == ""
    (lab.folder / "stop").touch()
    training.finish()
    assert watching.finish().stdout.endswith(lab.cli("summary").stdout)
    assert "neither --json" in lab.cli("summary", "--watch", "--json", exit_code=2).stderr
