"""Settings and YAML files: what is accepted, and what a mistake is told."""

import pytest

from itwin_profile import GPUMonitor, measure_gpu_utilization
from itwin_profile.errors import ConfigError
from itwin_profile.settings import Settings
from itwin_profile.trainer.build import build_job
from itwin_profile.trainer.yaml_file import load_yaml
from tests.support.lab import ROOT

QUICKSTART = ROOT / "configs/quickstart.yaml"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
TEXT_BOMB = "a0: xxxxxxxx\n" + "".join(f"a{n}: {f'${{a{n - 1}}}' * 9}\n" for n in range(1, 12))


def test_an_explicit_value_beats_the_environment(monkeypatch):
    monkeypatch.setenv("ITWIN_PROFILE_PROBING_INTERVAL", "0.5")
    monkeypatch.setenv("ITWIN_PROFILE_OFFLINE", "false")
    assert (Settings.resolve({}).probing_interval, Settings.resolve({}).offline) == (0.5, False)
    assert Settings.resolve({"probing_interval": 2}).probing_interval == 2
    monkeypatch.setenv("ITWIN_PROFILE_WARMUP_TIME", "soon")
    with pytest.raises(ConfigError, match="ITWIN_PROFILE_WARMUP_TIME must be a number"):
        Settings.resolve({})


@pytest.mark.parametrize(
    "settings",
    [
        {"probing_interval": 0.01}, {"probing_interval": float("nan")}, {"probing_interval": True}, {"warmup_time": -1},
        {"log_interval": 0.5}, {"job_id": "../elsewhere"}, {"probing_intervall": 1}, {"pue": 0.5},
    ],
    ids=str,
)  # fmt: skip
def test_wrong_settings_are_refused_before_training(settings):
    for entry_point in (GPUMonitor, measure_gpu_utilization):
        with pytest.raises(ConfigError, match=next(iter(settings))):
            entry_point(**settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "windows.yaml"
    path.write_bytes(QUICKSTART.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_yaml(path) == load_yaml(QUICKSTART)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_an_encoding_that_yaml_does_not_know_is_named(tmp_path, encoding):
    path = tmp_path / "other.yaml"
    path.write_bytes(f"# Grüße\n{QUICKSTART.read_text()}".encode(encoding))
    with pytest.raises(ConfigError, match="save the file as UTF-8"):
        load_yaml(path)


def test_overrides_interpolations_and_a_quoted_false():
    job = build_job(QUICKSTART, ['measure_gpu_data="false"', "config.batch_size=${epochs}", "model.channels=4"])
    assert (job.trainer.measure_gpu_data, job.trainer.config.batch_size, job.trainer.model[0].out_channels) == (
        False,
        40,
        4,
    )


def test_a_value_is_read_by_its_keys_type(tmp_path):
    path = tmp_path / "typed.yaml"
    typed = (
        "job_id: 0123\nnamespace: 007\nepochs: 010\nversion: 1.10\nrun_name: ${version}\ncarbon_region: NO\npods: [01]"
    )
    path.write_text(QUICKSTART.read_text().replace("epochs: 40", typed))
    overrides = ["checkpoints_location=None", "logger.tracking_uri=None", "logger.experiment_name=1e3"]
    trainer = build_job(path, [*overrides, "config.optim_lr=3e-4", "logger.run_name=12:30"]).trainer
    settings, logger = Settings.resolve(trainer.monitor_settings), trainer.logger
    assert (settings.job_id, settings.namespace, settings.pods, settings.carbon_region) == (
        "0123",
        "007",
        ("01",),
        "Norway",
    )
    assert (trainer.epochs, trainer.run_name, trainer.checkpoints_location, trainer.config.optim_lr) == (
        10,
        "1.10",
        None,
        3e-4,
    )
    assert (logger.experiment_name, logger.run_name, logger.tracking_uri[:7]) == ("1e3", "12:30", "sqlite:")


def test_a_quoted_number_or_switch_is_converted_for_a_class_that_takes_no_text():
    model = "model={_target_: torch.nn.Linear, in_features: '3', out_features: 2, bias: 'false'}"
    layer = build_job(QUICKSTART, [model]).trainer.model
    assert (layer.in_features, layer.bias) == (3, None)


@pytest.mark.parametrize("home", ["~", "$HOME", "${oc.env:HOME}"])
def test_every_path_finds_the_home_folder(tmp_path, monkeypatch, home):
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = ("checkpoints_location", "savedir", "logger.savedir", "logger.run_description")
    overrides = [*(f"{key}={home}/a" for key in keys), f"logger.tracking_uri=sqlite:///{home}/a"]
    trainer = build_job(QUICKSTART, overrides).trainer
    logger, savedir = trainer.logger, Settings.resolve(trainer.monitor_settings).savedir
    paths = (
        trainer.checkpoints_location,
        savedir,
        logger.savedir.parent,
        logger.run_description,
        logger.tracking_uri[10:],
    )
    assert set(map(str, paths)) == {f"{tmp_path}/a"}


def test_a_block_in_itwinais_manner_runs_and_its_other_keys_are_named(tmp_path, capsys):
    path = tmp_path / "block.yaml"
    path.write_text("""
        classes: 3
        adasum: False
        config: {optimizer: sgd, optim_momentum: 0.9, pin_gpu_memory: False, use_adasum: "${adasum}", loss: nllloss}
        ray_run_config: {_target_: ray.train.RunConfig, storage_path: "${itwinai.cwd:}/ray"}
        ray_search_space: {batch_size: {type: choice, categories: [2, 4]}}
        metrics:
          recall: {_target_: torchmetrics.classification.MulticlassRecall, num_classes: "${classes}"}
        model: {_target_: tests.support.importable.tiny_training.net}
        train_dataset: {_target_: tests.support.importable.tiny_training.data}
        logger: {_target_: tests.support.importable.tiny_training.Kept}
        progress_bar: false
    """)
    job = build_job(path)
    job.trainer.execute(**job.datasets)
    assert "train_recall" in job.trainer.logger.metrics
    assert capsys.readouterr().err.splitlines() == [
        "itwin-profile: itwinai's ray_run_config, ray_search_space will have no effect: "
        "this trainer does not start Ray or search for hyperparameters",
        "itwin-profile: itwinai's use_adasum will have no effect: this trainer has no Horovod",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "measure_gpu_data",
            "measure_gpu_dta",
            "measure_gpu_dta is not a key of TorchTrainer. Did you mean 'measure_gpu_data'",
        ),
        (
            "experiment_name",
            "experiment",
            "logger.experiment is not a key of MLFlowLogger. Did you mean 'experiment_name'",
        ),
        ("batch_size", "batchsize", "unknown key 'batchsize'. Did you mean 'batch_size'"),
        ("MLFlowLogger", "MlflowLogger", "logger._target_: .* Did you mean 'MLFlowLogger'"),
        (
            "_target_: itwin_profile.loggers",
            "target: itwin_profile.loggers",
            "logger.target is not a key. Did you mean '_target_'",
        ),
        ("epochs: 40", "epochs: many", "epochs must be a whole number"),
        ("measure_gpu_data: true", "measure_gpu_data: maybe", "measure_gpu_data must be true or false"),
        ("probing_interval: 1", "probing_interval: -1", "probing_interval must be a number of at least 0.05"),
        ("backend: auto", "backend: nvidai", "Did you mean 'nvidia'"),
        ("epochs: 40", "epochs: 40\nepochs: 4", "epochs is given twice, on lines 8 and 9"),
        ("  batch_size", "\tbatch_size", "line 10 is not valid YAML.*not tabs"),
        ("epochs: 40", "epochs: ${missing}", "epochs: Interpolation key 'missing' not found"),
        ("epochs: 40", "epochs: ${epochs}", "epochs: Recursive"),
        ("split: train", "split: training", "train_dataset: split cannot be 'training'. Did you mean 'train'"),
        ("epochs: 40", "#" * 1_000_001, "larger than 1 MB"),
        ("epochs: 40", ALIAS_BOMB, "expands to more than"),
        ("epochs: 40", "loop: &loop [*loop]", "expands to more than"),
        ("epochs: 40", "deep: " + "[" * 5000 + "]" * 5000, "(nesting depth|50 levels)"),
        ("epochs: 40", TEXT_BOMB, "expand without bound"),
        ("epochs: 40", TEXT_BOMB.replace("${", "${oc.select:'").replace("}", "'}"), "expand without bound"),
        ("epochs: 40", "epochs: " + "${" * 100_000, "interpolations"),
        ("epochs: 40", "epochs: ${HOME}", "write ..oc.env:HOME"),
        ("epochs: 40", "lr: 1\nseed: 2", "lr is not a key .* Nor are these: seed"),
        ("epochs: 40", "checkpoints_location: $UNSET/ckpt", "checkpoints_location has the variable .UNSET"),
        ("epochs: 40", r'checkpoints_location: "D:\runs\new"', "checkpoints_location .* path of Windows"),
        ("epochs: 40", r"savedir: D:\runs", "savedir .* path of Windows"),
        ("epochs: 40", "from_checkpoint: ~ckpt/a.pt", "from_checkpoint begins with ~ckpt"),
        ("experiment_name: quickstart", "tracking_uri: 'None'", "logger: tracking_uri is the text 'None'"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, old, new, message):
    path = tmp_path / "mine.yaml"
    path.write_text(QUICKSTART.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"mine.yaml: .*{message}"):
        build_job(path)
