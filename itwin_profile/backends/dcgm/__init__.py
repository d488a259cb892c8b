"""NVIDIA's dcgm-exporter, read through Prometheus."""

from itwin_profile.backends.dcgm.backend import DCGMBackend

__all__ = ["DCGMBackend"]
