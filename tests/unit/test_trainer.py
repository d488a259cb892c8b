"""`TorchTrainer`'s loop against a plain one, and what it says of keys that had no effect."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset

from itwin_profile.errors import ConfigError
from itwin_profile.trainer import TorchTrainer, trainer
from tests.support.importable.tiny_training import data, net, plain_losses, train

IN_ORDER = {"shuffle_train": False}
SGD = {"optimizer": "sgd", "optim_lr": 0.3}
sgd = partial(optim.SGD, lr=0.3)


def scheduled(name, make, **keys):
    return {**SGD, "lr_scheduler": name, **keys}, {"optimizer": sgd, "scheduler": make}


KEYS = {
    "defaults": ({}, {}),
    "no momentum": (SGD, {"optimizer": sgd}),
    "momentum": ({**SGD, "optim_momentum": 0.9}, {"optimizer": partial(sgd, momentum=0.9)}),
    "betas": ({"optim_betas": [0.5, 0.6]}, {"optimizer": partial(optim.Adam, betas=(0.5, 0.6))}),
    "adadelta": ({"optimizer": "adadelta", "optim_lr": 1}, {"optimizer": optim.Adadelta}),
    "own optimiser": (
        {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.1}},
        {"optimizer": partial(optim.AdamW, lr=0.1)},
    ),
    "its rate as a key": (
        {"optimizer": "torch.optim.Adamax", "optim_lr": 0.1},
        {"optimizer": partial(optim.Adamax, lr=0.1)},
    ),
    "own loss": (
        {"loss": {"_target_": "torch.nn.CrossEntropyLoss", "label_smoothing": 0.3}},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.3)},
    ),
    "a function": (
        {"loss": {"_target_": "torch.nn.functional.multi_margin_loss", "p": 2}},
        {"loss": nn.MultiMarginLoss(2)},
    ),
    "step": scheduled(
        "step", partial(lr_scheduler.StepLR, step_size=1, gamma=0.5), lr_scheduler_step_size=1, lr_scheduler_gamma=0.5
    ),
    "multistep": scheduled(
        "multistep", partial(lr_scheduler.MultiStepLR, milestones=[1], gamma=0.95), lr_scheduler_step_size=[1]
    ),
    "exponential": scheduled("exponential", partial(lr_scheduler.ExponentialLR, gamma=0.95)),
    "constant": scheduled("constant", lr_scheduler.ConstantLR),
    "linear": scheduled("linear", lr_scheduler.LinearLR),
    "polynomial": scheduled("polynomial", lr_scheduler.PolynomialLR),
    "cosine": scheduled("cosine", partial(lr_scheduler.CosineAnnealingLR, T_max=3)),
    "own scheduler": scheduled(
        {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2}, partial(lr_scheduler.StepLR, step_size=2)
    ),
    "by step": (
        {**SGD, "lr_scheduler": "cosine", "lr_scheduler_interval": "step", "gradient_accumulation_steps": 2},
        {
            "optimizer": sgd,
            "scheduler": partial(lr_scheduler.CosineAnnealingLR, T_max=9),
            "by_step": True,
            "batch_size": 8,
        },
    ),
    "accumulation": ({**SGD, "gradient_accumulation_steps": 4}, {"optimizer": sgd, "batch_size": 16}),
    "clipping": ({**SGD, "gradient_clip_norm": 0.1}, {"optimizer": sgd, "clip": 0.1}),
    "bf16": ({**SGD, "precision": "bf16"}, {"optimizer": sgd, "dtype": torch.bfloat16}),
    "fp16": (
        {**SGD, "precision": 16, "gradient_clip_norm": 0.1},
        {"optimizer": sgd, "dtype": torch.float16, "clip": 0.1},
    ),
}


@pytest.mark.parametrize("name", KEYS)
def test_losses_are_those_of_a_plain_loop(name, capsys):
    config, plain = KEYS[name]
    assert train({**config, **IN_ORDER}).logger.metrics["train_loss"] == pytest.approx(plain_losses(**plain), rel=1e-6)
    assert capsys.readouterr().err == ""


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()


class ByName(Around):
    def forward(self, pixels, labels=None):
        scores = self.net(pixels)
        return {"logits": scores, "loss": None if labels is None else cross_entropy(scores, labels)}


class PassesOn(ByName):
    def forward(self, pixels, **more):
        return super().forward(pixels, **more)


class WithTargets(Around):
    def forward(self, x, targets=None):
        return (scores := self.net(x)), cross_entropy(scores, targets)


class OfWholeBatch(Around):
    def forward(self, batch):
        return cross_entropy(self.net(batch["x"]), batch["y"])


class OfGraph(Around):
    def forward(self, graph):
        return self.net(graph.nodes[::30])


@dataclass
class Graph:
    nodes: torch.Tensor
    y: torch.Tensor

    def to(self, device):
        return Graph(self.nodes.to(device), self.y.to(device))


def join_graphs(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return Graph(inputs.repeat_interleave(30, dim=0), targets)


def named(*names):
    return [{"id": "text", **dict(zip(names, sample, strict=True))} for sample in data()]


BATCHES = {
    "a dict, and the model's own loss": (ByName, named("pixels", "labels"), {}),
    "a dict, and a model of torch's": (net, named("image", "label"), {}),
    "a dict for **kwargs, and the model's own loss": (PassesOn, named("pixels", "labels"), {}),
    "a dict as a whole": (OfWholeBatch, named("x", "y"), {}),
    "a tuple, and the model's own loss": (WithTargets, data(), {}),
    "a dict in a tuple": (ByName, [({"pixels": x}, y) for x, y in data()], {}),
    "an object": (OfGraph, data(), {"collate_fn": join_graphs}),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_of_any_form_trains_and_counts(name, monkeypatch):
    model, dataset, config = BATCHES[name]
    counted = []
    monkeypatch.setattr(trainer, "step", lambda samples, tokens: counted.append(samples))
    logger = train({**IN_ORDER, **config}, model=model(), datasets=[dataset, dataset]).logger
    assert logger.metrics["train_loss"] == pytest.approx(plain_losses(), rel=1e-6)
    assert counted == [4, 4, 4, 4, 4, 2] * 3
    assert ("loss" in logger.params) == ("own loss" not in name and model is not OfWholeBatch)


def test_a_batch_without_targets_gets_a_message():
    with pytest.raises(ConfigError, match="the batch has id, image, answer, and the model takes one tensor"):
        train(datasets=[named("image", "answer")])
    with pytest.raises(ConfigError, match="returned no loss, and the batch .dict. has no targets"):
        train(datasets=[named("pixels", "answer")], model=ByName())


def test_a_streams_last_short_step_is_taken():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data())

    assert train({"gradient_accumulation_steps": 4}, datasets=[Stream()]).updates_done == 6


def test_metrics_are_of_the_whole_dataset_and_the_test_set_is_scored():
    from torchmetrics.functional.classification import multiclass_f1_score

    metrics = {
        "f1": {"_target_": "torchmetrics.classification.MulticlassF1Score", "num_classes": 3},
        "hits": "accuracy",
        "own": cross_entropy,
    }
    done = train(metrics=metrics, datasets=[data(), data(9, seed=1), data(13, seed=2)], test_every=2)
    logged, (inputs, targets) = done.logger.metrics, data(13, seed=2).tensors
    assert logged["test_f1"][-1] == pytest.approx(float(multiclass_f1_score(done.result(inputs), targets, 3)))
    assert [len(logged[f"{stage}_f1"]) for stage in ("train", "validation", "test")] == [3, 3, 2]
    assert logged["validation_hits"] == pytest.approx(logged["validation_accuracy"])
    assert logged["test_own"] == pytest.approx(logged["test_loss"])


def test_early_stopping_ends_the_job_with_a_checkpoint(tmp_path):
    done = train(
        {"optim_lr": 0}, datasets=[data(), data()], epochs=9, early_stopping_patience=2, checkpoint_every=5,
        checkpoints_location=tmp_path,
    )  # fmt: skip
    assert done.current_epoch == torch.load(tmp_path / "last.pt")["epochs_done"] == 3


class OwnEpoch(TorchTrainer):
    def train_epoch(self):
        return sum(float(self.train_step(batch, number)) for number, batch in enumerate(self.train_dataloader))


def test_an_epoch_of_ones_own_keeps_training_out_of_the_validation_metrics(capsys):
    config = {"lr_scheduler": "linear", "lr_scheduler_interval": "step"}
    logged = train(config, OwnEpoch, [data(), data(9, seed=1)], metrics={"hits": "accuracy"}).logger.metrics
    assert logged["validation_hits"] == pytest.approx(logged["validation_accuracy"])
    assert "nothing has read config.lr_scheduler" in capsys.readouterr().err


def test_the_scheduler_drives_a_subclasss_own_optimiser():
    class OwnOptimizer(TorchTrainer):
        def create_model_loss_optimizer(self):
            super().create_model_loss_optimizer()
            self.optimizer = optim.SGD(self.model.parameters(), 0.8)

    done = train({"lr_scheduler": "exponential", "lr_scheduler_gamma": 0.5}, OwnOptimizer)
    assert done.optimizer.param_groups[0]["lr"] == pytest.approx(0.1)


class OwnStep(TorchTrainer):
    def train_step(self, batch, batch_idx):
        return self.loss(self.model(batch[0]), batch[1]) * self.config.scale


def test_keys_that_nothing_reads_are_named_and_are_no_params(capsys):
    config = {"scale": 2, "amp": True, "precision": "bf16", "optim_momentum": 0.9}
    params = train(config, OwnStep, metrics=["accuracy"]).logger.params
    unread = "config.amp, config.precision, config.optim_momentum, metrics"
    assert capsys.readouterr().err.count(f"nothing has read {unread}, so they had no effect") == 1
    assert (params["unread_keys"], params["scale"]) == (unread, 2)
    assert not {"amp", "precision", "optim_momentum"} & params.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {"optim_lrr": 1, "scale": 1}, "kind": OwnStep}, "unknown key 'optim_lrr'. Did you mean 'optim_lr'"),
        ({"config": {"precision": "bf61"}}, "precision cannot be 'bf61'. Did you mean 'bf16'"),
        ({"config": {"loss": "crossentropy"}}, "loss cannot be 'crossentropy'. Did you mean 'cross_entropy'"),
        ({"config": {"optimizer": {"_target_": "torch.optim.SGD", "rate": 1}}}, "optimizer.rate is not a key of SGD"),
        ({"config": {"gradient_clip_norm": 0}}, "gradient_clip_norm must be above 0"),
        ({"strategy": "horovod"}, "this trainer has no Horovod"),
        ({"early_stopping_patience": 2}, "needs a validation_dataset"),
        ({"test_every": 2}, "needs a test_dataset"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_training(arguments, message):
    with pytest.raises(ConfigError, match=message):
        train(**arguments)
