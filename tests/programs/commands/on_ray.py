"""Ray Train with two workers, or Ray Tune with two trials at once. With `monitor`, the function measures itself."""

import os
import sys
import time
from contextlib import nullcontext

import ray

KIND, ENTRY = sys.argv[1:]


def train(config):
    from scripted import note_training

    from itwin_profile import GPUMonitor
    from itwin_profile.loggers import MLFlowLogger

    with GPUMonitor(MLFlowLogger()) if ENTRY == "monitor" else nullcontext():
        for _ in range(80):
            note_training(ray.train.get_context().get_world_rank() if KIND == "train" else 0)
            time.sleep(0.1)


ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
storage = os.path.abspath("results")
if KIND == "train":
    import ray.train.torch

    scaling, run = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=storage)
    ray.train.torch.TorchTrainer(train, train_loop_config={}, scaling_config=scaling, run_config=run).fit()
else:
    import ray.tune

    space = {"rate": ray.tune.grid_search([1, 2])}
    assert (
        not ray.tune.Tuner(train, param_space=space, run_config=ray.tune.RunConfig(storage_path=storage)).fit().errors
    )
