"""Secrets stay out, users' text stays text, and the defaults hold on a shared machine."""

import linecache
import socket
from types import SimpleNamespace

import pytest

from itwin_profile.common import machine, retry
from itwin_profile.common.log import warn
from itwin_profile.common.ranks import Rank
from itwin_profile.common.redaction import redact, redact_params
from itwin_profile.delivery.exporters import LoggerExporter
from itwin_profile.errors import RecordingError
from itwin_profile.integrations.tracking_config import LoggerSpec
from itwin_profile.loggers import ConsoleLogger
from itwin_profile.loggers.csv import CSVLogger
from itwin_profile.loggers.entries import Metrics
from itwin_profile.loggers.mlflow import target as targets
from itwin_profile.monitor.batches import count_samples
from itwin_profile.monitor.frames import Frame
from itwin_profile.recording import job_id
from itwin_profile.recording.reader import read_streams
from itwin_profile.settings import Settings
from tests.support.recordings import write_call


@pytest.mark.parametrize("scheme", ["https", "postgresql", "mysql+pymysql"])
@pytest.mark.parametrize("password", ["hun<ter2", "hun>ter2", 'hun"ter2', "hun ter2", "h@n ter2"])
def test_a_password_with_odd_characters_is_hidden(scheme, password):
    assert redact(f"at {scheme}://me:{password}@host:5000/db now") == f"at {scheme}://me:***@host:5000/db now"


def test_an_address_with_a_port_is_left_alone():
    text = "http://host:5000 does not answer, so write to admin@example.org"
    assert redact(text) == text


def test_secret_params_are_hidden_and_others_kept():
    secret = {"wandb_key": "a", "private_key": "a", "db_pass": "a", "auth": "a", "service_key": "a1" * 16}
    plain = {"sort_key": "loss", "bypass": "a", "two_pass": "True", "author": "a"}
    assert redact_params({**secret, **plain}) == {**dict.fromkeys(secret, "***"), **plain}


def test_no_line_of_a_long_string_is_quoted(tmp_path):
    (path := tmp_path / "train.py").write_text(
        'connect("""first\nhunter2\nhunter3""".strip(), "a\\\nhunter4")  # hunter5\n'
    )
    linecache.checkcache()
    code = compile(path.read_text(), str(path), "exec")
    sources = [Frame(code, line).source for line in range(1, 5)]
    assert sources == ['connect("..."', '"..."', '"...".strip(), "..."', '"...")']


def test_a_warning_cannot_steer_the_terminal(capsys):
    warn("in \x1b[2Jtrain\udcff.py")
    assert capsys.readouterr().err == "itwin-profile: in \\x1b[2Jtrain\\udcff.py\n"


def test_a_phase_is_no_formula_in_a_csv_file(tmp_path):
    with CSVLogger(tmp_path).start_logging() as logger:
        logger.log_metrics(Metrics({"gpu_power_W": 1.0}, 0, 0, "time", "=cmd\udcff"))
    assert ",'=cmd\\udcff," in logger.path.read_text()


def test_counting_a_batch_looks_at_few_of_its_parts():
    class Token:
        looks = 0

        @property
        def shape(self):
            Token.looks += 1

    assert count_samples([[Token()] * 2048] * 64) == 0
    assert Token.looks <= 100


def test_a_name_that_another_user_holds_is_free(monkeypatch):
    name = f"test-{id(monkeypatch)}"
    with socket.socket(socket.AF_UNIX) as holder:
        holder.bind(f"\0{machine._socket_name(machine.digest(name))}")
        assert not machine.hold_on_machine(name)
        monkeypatch.setattr("psutil.Process.uids", lambda process: SimpleNamespace(real=-1))
        assert machine.hold_on_machine(name)


def test_a_job_over_the_limit_of_ranks_is_told_so(tmp_path):
    write_call(tmp_path, world_size=262_145)
    with pytest.raises(RecordingError, match="over 262,144 ranks"):
        read_streams(tmp_path)


@pytest.mark.parametrize(
    ("variable", "is_shared", "run_id", "only_records"),
    [("SLURM_JOB_ID", True, None, True), ("PBS_JOBID", True, None, True), ("SLURM_JOB_ID", False, None, False),
     ("SLURM_JOB_ID", True, "its own", False)],
)  # fmt: skip
def test_a_scheduled_job_does_not_write_to_sqlite_on_a_network_disk(
    monkeypatch, variable, is_shared, run_id, only_records
):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(targets, "is_on_network_file_system", lambda path: is_shared)
    target = targets.MLflowTarget("sqlite:////scratch/mlflow.db", run_id=run_id)
    assert bool(target.reason_to_only_record(Settings(), Rank())) == only_records


def test_a_relative_store_stays_where_it_is_after_a_chdir(tmp_path, monkeypatch):
    (tmp_path / "own-runs").mkdir()
    monkeypatch.chdir(tmp_path)
    first = targets.store_uri("file:./own-runs")
    monkeypatch.chdir(tmp_path / "own-runs")
    assert first == targets.store_uri("file:./own-runs") == f"file:{tmp_path}/own-runs"


def test_every_ranks_samples_go_to_a_logger_unless_the_user_chose_ranks():
    assert targets.other_loggers(ConsoleLogger(), Rank(3, 3, 4))
    assert not targets.other_loggers(ConsoleLogger(log_on_workers=0), Rank(3, 3, 4))


def test_a_disabled_wandb_run_gets_no_run_beside_it():
    assert LoggerSpec.beside_wandb_run(SimpleNamespace(disabled=True)).is_disabled


def test_a_logger_that_is_down_for_minutes_loses_nothing(monkeypatch):
    now, taken, waiting = SimpleNamespace(s=0.0), [], [Metrics({"key": value}, value, 0, "time") for value in range(3)]
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: now.s))

    def log(item, **options):
        if now.s < 300:
            raise RuntimeError("down")
        taken.append(item)

    def entries(has_ended):
        while waiting:
            yield waiting[0]
            waiting.pop(0)

    exporter = LoggerExporter(entries, lambda: SimpleNamespace(log=log), 0, str, retry.FailurePolicy("it", print))
    for now.s in range(0, 300, 10):
        with pytest.raises(retry.OutageError):
            exporter.export(has_ended=False)
    now.s = 300
    exporter.export(has_ended=False)
    assert taken == [0, 1, 2]


def test_a_requeued_job_keeps_its_id_under_another_step_number(tmp_path):
    def identify(step, restarts):
        job_id._calls_in_this_process.clear()
        env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": step, "SLURM_RESTART_COUNT": restarts}
        return job_id.identify_job(Settings.resolve({"savedir": tmp_path}), Rank(), None, env).job_id

    write_call(tmp_path / identify("0", "0"))
    write_call(tmp_path / identify("2", "0"), outcome="killed")
    assert identify("1", "1") == "slurm-7.2"
