"""A resume goes on exactly, `from_checkpoint` starts anew, and no model is lost."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from configs.gan import GANTrainer, discriminator, generator
from itwin_profile.errors import ConfigError
from itwin_profile.trainer import TorchTrainer
from tests.support.importable.tiny_training import Augmented, are_equal, data, net, train
from tests.support.lab import ROOT

SGD = {"optimizer": "sgd", "optim_lr": 0.3, "optim_momentum": 0.9}


class OwnLoop(TorchTrainer):
    def train(self):
        for _ in range(self.current_epoch, self.epochs):
            self.train_epoch()
            self.on_epoch_end(self.validation_epoch())
            if self.should_stop():
                break


class OwnDecay(TorchTrainer):
    def validation_epoch(self):
        self.optimizer.param_groups[0]["lr"] /= 2
        return {}


@pytest.fixture
def resumable(tmp_path):
    return {"checkpoints_location": tmp_path, "resume": True}


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {}),
        ({**SGD, "lr_scheduler": "multistep", "lr_scheduler_step_size": [1, 4]}, {"checkpoint_every": 2}),
        ({"lr_scheduler": "cosine", "lr_scheduler_interval": "step", "gradient_accumulation_steps": 4}, {}),
        ({**SGD, "optim_lr": 9, "lr_scheduler": "plateau", "lr_scheduler_step_size": 1}, {}),
        ({**SGD, "precision": "fp16", "optim_lr": 9}, {}),
        (SGD, {"early_stopping_patience": 4, "epochs": 30}),
        ({**SGD, "lr_scheduler": "linear"}, {"kind": OwnLoop}),
        (SGD, {"kind": OwnDecay}),
        ({"lr_scheduler": partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda epoch: np.cos(epoch / 9))}, {}),
    ],
)
def test_a_resumed_job_ends_with_the_same_bits(resumable, config, arguments):
    def job(**more):
        datasets = [Augmented(), data(9, seed=1)]
        return train(config, model=net(0.3), datasets=datasets, **{"epochs": 6, **arguments, **more})

    assert job(stop_in=3, **resumable).result is None
    resumed, unbroken = job(**resumable), job()
    assert 0 < len(resumed.logger.metrics["train_batch_loss"]) < len(unbroken.logger.metrics["train_batch_loss"])
    assert resumed.current_epoch == unbroken.current_epoch < 30
    assert are_equal(resumed.result, unbroken.result)


def test_a_subclasss_second_model_and_optimiser_are_resumed(resumable):
    def job(**more):
        torch.manual_seed(0)
        models = {"model": generator(2, 4), "discriminator": discriminator(4)}
        images = [(torch.full((64,), number / 8),) for number in range(8)]
        return train(
            {"noise_size": 2}, lambda config, **rest: GANTrainer(config=config, **rest), [images], **models, **more
        )

    job(stop_in=1, **resumable)
    assert are_equal(job(**resumable).discriminator, job().discriminator)


def test_new_values_apply_to_a_resume_and_are_logged(resumable, capsys):
    schedule = {"lr_scheduler": "exponential", "lr_scheduler_gamma": 0.5}
    train(schedule, epochs=2, **resumable)
    logger = train({**schedule, "optim_lr": 0.8, "batch_size": 11}, epochs=4, **resumable).logger
    assert logger.metrics["learning_rate"] == pytest.approx([0.2, 0.1])
    assert len(logger.metrics["train_batch_loss"]) == 4
    changed = {name: value for name, value in logger.params.items() if name.startswith("from_epoch_2.")}
    assert changed == {"from_epoch_2.optim_lr": "0.8", "from_epoch_2.batch_size": "11", "from_epoch_2.epochs": "4"}
    assert "optim_lr is 0.8 (it was 0.001)" in capsys.readouterr().err
    assert train({"optim_lr": 0.8}, epochs=5, **resumable).optimizer.param_groups[0]["lr"] == 0.8
    with pytest.raises(ConfigError, match="cannot change the optimizer from Adam to SGD"):
        train(SGD, epochs=6, **resumable)


def test_a_resume_changes_only_what_was_changed(resumable):
    def weighted(*weights):
        return {"loss": torch.nn.CrossEntropyLoss(torch.tensor(weights))}

    train({**SGD, **weighted(1.0, 1.0, 1.0)}, OwnDecay, [data(), data()], epochs=2, **resumable)
    done = train({**SGD, **weighted(1.0, 5.0, 9.0), "optim_weight_decay": 0.01}, **resumable)
    group = done.optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"], done.loss.weight.tolist()) == (0.3 / 4, 0.01, [1, 5, 9])


def test_a_schedule_by_step_keeps_its_place_at_a_new_batch_size(resumable):
    config = {"lr_scheduler": "cosine", "lr_scheduler_interval": "step"}
    train(config, epochs=4, stop_in=2, **resumable)
    resumed, unbroken = (train({**config, "batch_size": 11}, epochs=4, **more) for more in (resumable, {}))
    assert resumed.logger.metrics["learning_rate"] == pytest.approx(unbroken.logger.metrics["learning_rate"][2:])


def test_from_checkpoint_is_a_new_job_from_those_weights(tmp_path):
    first = train(epochs=4, checkpoints_location=tmp_path / "first")
    torch.save(first.result.state_dict(), tmp_path / "weights.pt")
    expected = train(SGD, model=first.result).result
    for source in ("first", "weights.pt"):
        tuned = train(SGD, from_checkpoint=tmp_path / source, checkpoints_location=tmp_path / "tuned")
        assert are_equal(tuned.result, expected)
        assert tuned.monitored_job.job_id != first.monitored_job.job_id
    with pytest.raises(ConfigError, match="the checkpoint's model does not fit"):
        train(from_checkpoint=tmp_path / "first", model=torch.nn.Linear(4, 3))


def test_a_second_job_keeps_the_first_ones_models(tmp_path):
    train(datasets=[data(), data()], checkpoints_location=tmp_path)
    earlier = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    train(SGD, datasets=[data(), data()], checkpoints_location=tmp_path)
    (archive,) = tmp_path.glob("before-*")
    assert {path.name: path.read_bytes() for path in archive.iterdir()} == earlier
    assert earlier.keys() == {"best.pt", "last.pt"} == {path.name for path in tmp_path.glob("*.pt")}


def test_a_save_that_is_cut_off_leaves_the_last_good_file(resumable, monkeypatch):
    def save_half(state, file):
        file.write(b"half")
        raise KeyboardInterrupt

    train(epochs=1, **resumable)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_half)
        train(**resumable)
    assert are_equal(train(**resumable).result, train().result)


@pytest.mark.parametrize("release", ["44b32cd", "b8645e7"])
def test_a_released_checkpoint_is_resumed(resumable, tmp_path, release):
    """That release trained `net(0.3)` on `data()` for one epoch."""
    shutil.copy(ROOT / f"tests/data/released/checkpoint-{release}.pt", tmp_path / "last.pt")
    resumed = train(model=net(0.3), **resumable)
    assert len(resumed.logger.metrics["train_loss"]) == 2
    torch.testing.assert_close(resumed.result.state_dict(), train(model=net(0.3)).result.state_dict())
    shutil.copy(ROOT / f"tests/data/released/checkpoint-{release}.pt", tmp_path / "last.pt")
    assert train({"optim_lr": 0.5}, **resumable).optimizer.param_groups[0]["lr"] == 0.5
