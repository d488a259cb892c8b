"""Under torchrun: each strategy against a plain loop, an unbroken job and torchmetrics on the whole dataset."""

import torch
import torch.distributed as dist
from scripted import tell
from tiny_training import Augmented, are_equal, data, net, plain_losses, train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score

from itwin_profile.trainer import TorchTrainer


class CountsAllReduces(TorchTrainer):
    all_reduces = 0

    def create_model_loss_optimizer(self):
        def count(group, bucket):
            self.all_reduces += 1
            return allreduce_hook(group, bucket)

        super().create_model_loss_optimizer()
        self.model.register_comm_hook(None, count)


def check_losses(strategy):
    config = {"shuffle_train": False, "gradient_accumulation_steps": 2, "gradient_clip_norm": 0.1, "optim_lr": 0.1}
    model = net(seed=dist.get_rank())  # Rank 0's weights count.
    losses = train(config, strategy=strategy, model=model).logger.metrics["train_loss"]
    plain = plain_losses(lambda parameters: torch.optim.Adam(parameters, 0.1), clip=0.1, batch_size=16)
    torch.testing.assert_close(losses, plain, rtol=1e-5, atol=0)


def check_resume(strategy, workers):
    def job(**more):
        config = {"lr_scheduler": "cosine", "gradient_accumulation_steps": 2, "num_workers_dataloader": workers}
        return train(config, datasets=[Augmented(), data(9)], model=net(0.3), strategy=strategy, epochs=4, **more)

    resumable = {"checkpoints_location": strategy, "resume": True}
    job(stop_in=2, **resumable)
    dist.barrier()
    resumed = job(**resumable)
    assert len(resumed.logger.metrics["train_loss"]) == 2
    assert are_equal(resumed.result, job().result)
    alone = net()
    alone.load_state_dict(torch.load(f"{strategy}/last.pt")["model"])
    assert are_equal(alone, resumed.result)


def check_metrics(strategy):
    """Rank 1 has a batch fewer of the validation set, and none of the test set."""
    datasets = [data(), data(9, seed=1), data(1)]
    done = train(strategy=strategy, datasets=datasets, metrics=["multiclass_f1_score"], epochs=1)
    inputs, targets = data(9, seed=1).tensors
    expected = float(multiclass_f1_score(done.result(inputs), targets, 3))
    torch.testing.assert_close(done.logger.metrics["validation_multiclass_f1_score"], [expected], rtol=1e-6, atol=0)
    assert len(done.logger.metrics["test_loss"]) == 1
    done = train(strategy=strategy, datasets=datasets[:2], metrics={"auroc": "multiclass_auroc"}, epochs=1)
    expected = float(multiclass_auroc(done.result(inputs), targets, 3))
    torch.testing.assert_close(done.logger.metrics["validation_auroc"], [expected], rtol=1e-6, atol=0)


dist.init_process_group("gloo")
for strategy, workers in (("ddp", 1), ("fsdp", 0)):
    check_losses(strategy)
    check_resume(strategy, workers)
    check_metrics(strategy)
counted = train({"gradient_accumulation_steps": 2}, CountsAllReduces)
if dist.get_rank() == 0:
    tell(all_reduces=counted.all_reduces, updates=counted.updates_done)
dist.destroy_process_group()
