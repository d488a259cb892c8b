"""Logs losses beside the samples: with_samples.py LOGGER_CLASS ARGUMENTS_AS_JSON"""

import json
import sys
import time

from itwin_profile import GPUMonitor
from itwin_profile.loggers import MLFlowLogger, TensorBoardLogger, WandBLogger

kinds = {kind.__name__: kind for kind in (MLFlowLogger, TensorBoardLogger, WandBLogger)}
logger = kinds[sys.argv[1]](**json.loads(sys.argv[2]))
with logger.start_logging(), GPUMonitor(logger, warmup_time=0, probing_interval=0.25, flush_timeout=150):
    logger.save_hyperparameters({"lr": 0.1, "api_key": "s3cret-value"})
    for step in range(3):
        time.sleep(0.7)
        logger.log(1 / (step + 1), "loss", step=step)
    logger.log("a note", "note", kind="text")
