"""Stands in for torchvision, whose datasets would need a download."""

from . import datasets, transforms, utils

__all__ = ["datasets", "transforms", "utils"]
