"""Runs in each process that a test starts. Collections take a third of the import of torch, Lightning or mlflow."""

import gc

gc.set_threshold(50_000)
