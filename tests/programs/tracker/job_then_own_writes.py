"""job.py, after which rank 0 logs a loss itself."""

import os
import runpy

logger = runpy.run_module("job")["logger"]
if os.environ["RANK"] == "0":
    with logger.start_logging():
        logger.log(0.5, "loss")
os._exit(0)  # The job's totals are not this test's subject, and would double its time.
