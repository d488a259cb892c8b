"""Everything that we hook, wrap or replace in a user's process. docs/hooks.md gives the reason for each.

The modules here only put a hook in place. What it is for comes from `monitor` and `launch`, as a function.
"""

import os

NAMES = (
    *("waits", "garbage_collection", "switch_interval", "sigterm", "optimizers", "loaders", "cuda_graphs"),
    *("generation", "checkpoints", "stack_dumps", "backward"),
    # Only below `run`:
    *("exits", "process_groups", "mlflow_runs", "launchers", "trainers"),
)

# The setting `disabled_hooks`. A process below `run` needs it before it has loaded the settings.
disabled = set(os.environ.get("ITWIN_PROFILE_DISABLED_HOOKS", "").replace(",", " ").split())
