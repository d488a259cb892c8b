"""Crashes in its second epoch, resumes, and compares the weights with an unbroken run's."""

import mlflow
import torch
from scripted import tell

from itwin_profile.loggers import MLFlowLogger
from itwin_profile.trainer import TorchTrainer
from itwin_profile.trainer.digits import DigitsNet, load_digits


class Crashes(TorchTrainer):
    def on_epoch_end(self, metrics):
        if self.current_epoch == 1:
            raise MemoryError


def train(kind, **options):
    torch.manual_seed(0)
    return kind(epochs=3, model=DigitsNet(4), **options).execute(load_digits(), load_digits("validation"))


options = {"logger": MLFlowLogger(), "measure_gpu_data": True, "checkpoints_location": "saved", "resume": True}
try:
    train(Crashes, **options)
except MemoryError:
    tell(statuses=list(mlflow.search_runs(search_all_experiments=True).status))
resumed, unbroken = train(TorchTrainer, **options), train(TorchTrainer)
tell(same=all(map(torch.equal, resumed.parameters(), unbroken.parameters())))
