"""A small PyTorch trainer, and the YAML that builds it."""

from typing import TYPE_CHECKING, Any

from itwin_profile.errors import import_extra

if TYPE_CHECKING:
    from itwin_profile.trainer.trainer import TorchTrainer

__all__ = ["TorchTrainer"]


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, which a mistake in a YAML file should not have to wait for."""
    if name != "TorchTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("torch", "torch")
    from itwin_profile.trainer.trainer import TorchTrainer

    return TorchTrainer
