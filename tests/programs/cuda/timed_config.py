"""`itwin-profile train`, which also prints when training began and ended."""

import lifetime  # isort: split

import sys
import time
from pathlib import Path

from itwin_profile.trainer.build import build_job

job = build_job(Path(sys.argv[1]), sys.argv[2:])
train, test_epoch, began = job.trainer.train, job.trainer.test_epoch, []


def timed_train():
    began.append(time.time())
    train()
    lifetime.end(*began)


def timed_test_epoch():
    metrics = test_epoch()
    lifetime.end(*began)
    return metrics


job.trainer.train, job.trainer.test_epoch = timed_train, timed_test_epoch
job.trainer.execute(**job.datasets)
