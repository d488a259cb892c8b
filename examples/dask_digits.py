"""Train a digits classifier by DDP on Dask workers, and measure every worker's GPU.

    python examples/dask_digits.py                       # on two worker processes of this machine
    python examples/dask_digits.py tcp://scheduler:8786  # on a cluster that is running

For dask-cuda or dask-jobqueue, change `connect`:

    Client(dask_cuda.LocalCUDACluster())

    cluster = dask_jobqueue.SLURMCluster(cores=8, processes=1, memory="32GB", job_extra_directives=["--gpus=1"])
    cluster.scale(jobs=4)
    client = Client(cluster)
    client.wait_for_workers(4)

It needs the extra itwin-profile[dask]. docs/dask.md has the rest.
"""

import sys

import dask.array as da
from distributed import Client
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from itwin_profile.integrations.dask import NeuralNetClassifier
from itwin_profile.loggers import MLFlowLogger


def connect() -> Client:
    if len(sys.argv) > 1:
        return Client(sys.argv[1])
    return Client(n_workers=2, dashboard_address="127.0.0.1:0")  # starts a LocalCluster


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(images / 16, digits, random_state=0)
    classifier = NeuralNetClassifier(
        nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
        max_iter=15,
        lr=0.005,
        monitor={"logger": MLFlowLogger(experiment_name="dask-digits"), "warmup_time": 0},
        verbose=True,
    )
    with connect():
        classifier.fit(da.from_array(X, chunks=(400, -1)), da.from_array(y, chunks=400))

    print(f"held-out accuracy: {classifier.score(X_test, y_test):.1%}")
    print(f"for energy and idle causes: itwin-profile summary {classifier.job_folder_}")


# Dask's worker processes import this file.
if __name__ == "__main__":
    main()
