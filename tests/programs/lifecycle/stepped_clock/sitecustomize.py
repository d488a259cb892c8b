"""Sets the wall clock of every process back by an hour once the file `stepped` exists."""

import os
import time

true_time = time.time
time.time = lambda: true_time() - 3600 * os.path.exists("stepped")
