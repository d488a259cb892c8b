"""itwinai's own trainer and loggers, under our decorator."""

import time

import psutil
import simgpu
import torch
from itwinai.loggers import ConsoleLogger, LoggersCollection, MLFlowLogger
from itwinai.torch.trainer import TorchTrainer
from scripted import tell, truth

from itwin_profile import measure_gpu_utilization  # The one line that differs.


class MyTrainer(TorchTrainer):
    @measure_gpu_utilization
    def train(self):
        with truth(simgpu.boards()[0]):
            super().train()
        import mlflow

        tell(status=mlflow.get_run(self.mlflow_worker_run_id).info.status)

    def train_epoch(self):
        tell(children=len(psutil.Process().children()))
        time.sleep(4)
        return super().train_epoch()


data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
logger = LoggersCollection([MLFlowLogger(experiment_name="theirs", log_on_workers=-1), ConsoleLogger()])
trainer = MyTrainer(
    config={"num_workers_dataloader": 0}, epochs=2, model=torch.nn.Linear(4, 2), logger=logger, measure_gpu_data=True
)
trainer.execute(data, data)
tell(switch=trainer.measure_gpu_data)
