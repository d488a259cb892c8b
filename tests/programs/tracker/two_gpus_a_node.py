"""job.py, with boards 0 and 1 on node 0 and the next two on node 1."""

import os
import runpy

os.environ["CUDA_VISIBLE_DEVICES"] = "0,1" if os.environ["GROUP_RANK"] == "0" else "2,3"
runpy.run_module("job")
