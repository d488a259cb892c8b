"""Each logger, read back through its destination's own library."""

import json
import pickle

import pytest

from itwin_profile.loggers import MLFlowLogger

WITH_SAMPLES = "loggers/with_samples.py"


def test_mlflow_logger_takes_every_kind_of_item(lab, store):
    told = lab.run_program("loggers/every_kind.py").told
    (run,) = store.runs()
    assert told == {"same": True, "table": {"a": [0, 1]}}
    assert (run.info.run_name, run.info.status, run.data.tags["mlflow.note.content"]) == ("mine", "FINISHED", "why")
    assert run.data.metrics == {"loss ___": 0.5, "fluent": 1}
    assert run.data.params == {"optimizer.lr": "0.1", "hf_token": "***", "max_tokens": "5"}
    assert run.data.tags["changed_param.optimizer.lr"] == "0.2"
    names = {each.path for each in store.client.list_artifacts(run.info.run_id)}
    assert names == {"notes", "table.json", "plot.png", "picture.png", "inputs", "model"}


def test_mlflow_logger_ends_only_the_runs_that_it_made(store):
    logger = MLFlowLogger(tracking_uri=store.uri)
    with pytest.raises(KeyError), logger.start_logging():
        raise KeyError
    given = store.client.create_run("0").info.run_id
    for context in ({"run_id": given}, {"rank": 1, "parent_run_id": given}):
        logger.create_logger_context(**context)
        assert pickle.loads(pickle.dumps(logger)).tracking_uri == store.uri
        logger.destroy_logger_context()
    assert sorted(run.info.status for run in store.runs()) == ["FAILED", "FINISHED", "RUNNING"]
    assert [run.info.run_name for run in store.workers()] == ["worker_1"]


def test_mlflow_logger_and_its_samples_share_a_run(lab, server):
    lab.gpus(watts=[200])
    lab.run_program(WITH_SAMPLES, "MLFlowLogger", json.dumps({"experiment_name": server.experiment}))
    (run,) = server.runs()
    assert [each.step for each in server.history(run, "loss")] == [0, 1, 2]
    assert len(server.values(run, "gpu_power_W")) >= 8
    assert run.data.metrics["job_gpu_energy_J"] == pytest.approx(run.data.metrics["gpu_energy_J"], abs=0.01)


def test_tensorboard_keeps_samples_off_the_users_step_axis(lab):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    lab.gpus(watts=[200])
    lab.run_program(WITH_SAMPLES, "TensorBoardLogger", "{}")
    runs = ("rank-0", f"{lab.summary().job_id}/gpu-rank-0")
    own, gpu = (EventAccumulator(str(lab.folder / "mllogs/tensorboard" / run)).Reload() for run in runs)
    assert [each.step for each in own.Scalars("loss")] == [0, 1, 2]
    assert own.Tensors("note")[0].tensor_proto.string_val == [b"a note"]
    power = gpu.Scalars("gpu_power_W")
    assert [each.step for each in power] == list(range(len(power)))
    assert power[4].value == pytest.approx(200, rel=0.2)
    assert power[4].wall_time - power[0].wall_time == pytest.approx(1, abs=0.01)


def read_wandb(path):
    """The history and configuration in an offline run's file: 32 KiB blocks of LevelDB-style records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pending, history, config = path.read_bytes(), 7, b"", [], {}
    while offset + 7 <= len(data):
        if 32768 - offset % 32768 < 7:
            offset += 32768 - offset % 32768
            continue
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending, offset = pending + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            items = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            history += [items] * bool(items)
            config.update({item.key: json.loads(item.value_json) for item in record.config.update})
    return history, config


def test_wandb_keeps_samples_off_the_users_step_axis(lab):
    lab.gpus(watts=[200])
    lab.run_program(WITH_SAMPLES, "WandBLogger", json.dumps({"offline_mode": True}), HOME=lab.folder)
    runs = [read_wandb(path) for path in lab.folder.glob("mllogs/wandb/wandb/offline-run-*/*.wandb")]
    (own, config), (gpu, _) = sorted(runs, key=lambda run: "loss" not in run[0][0])
    assert [(row["_step"], row["loss_step"]) for row in own] == [(0, 0), (1, 1), (2, 2)]
    assert (config["lr"], config["api_key"]) == ("0.1", "***")
    assert [row["gpu_step"] for row in gpu] == list(range(len(gpu)))
    assert gpu[4]["gpu_power_W"] == pytest.approx(200, rel=0.2)


def test_every_rank_and_the_total_reach_tensorboard_and_the_console(lab):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    lab.gpus(2, watts=[100, 300])
    first, second = lab.run_ranks("loggers/on_every_rank.py", 2, ITWIN_PROFILE_JOB_ID="job")
    boards = lab.folder / "mllogs/tensorboard/job"
    assert sorted(path.name for path in boards.iterdir()) == ["gpu-job", "gpu-rank-0", "gpu-rank-1"]
    (total,) = EventAccumulator(str(boards / "gpu-job")).Reload().Scalars("job_gpu_energy_J")
    assert total.value == pytest.approx(lab.summary().gpu_energy_J, rel=1e-3)
    assert "job_gpu_energy_J=" in first.stdout + second.stdout and "gpu_power_W=" in second.stdout
