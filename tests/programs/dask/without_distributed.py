"""Imports the integration as if `distributed` were not installed."""

import sys

sys.modules["distributed"] = None
from itwin_profile.integrations.dask import JobResults  # noqa: E402, F401
