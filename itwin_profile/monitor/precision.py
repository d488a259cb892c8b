"""The precision of a model's matrix products, which chooses the peak for MFU."""

import sys
from typing import Any

from itwin_profile.common.log import suppress_and_log


def precision_name(dtype: str, model: Any) -> str | None:
    """From a dtype, or from Lightning's `precision`. None if it is not known."""
    if "bf" in dtype:
        return "bf16"
    if "32" in dtype:
        with suppress_and_log("torch does not tell whether it uses TF32"):
            return "tf32" if _uses_tf32(sys.modules["torch"], model) else "fp32"
    return "fp16" if "16" in dtype else None


def _uses_tf32(torch: Any, model: Any) -> bool:
    """Matrix products use it where they are allowed to, and convolutions unless they are forbidden."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(torch.backends, "fp32_precision"):  # From torch 2.9, the older flags raise once these are set.
        in_products = matmul.fp32_precision == "tf32"
        in_convolutions = cudnn.conv.fp32_precision == "tf32"
    else:
        in_products = matmul.allow_tf32
        in_convolutions = cudnn.allow_tf32
    has_convolutions = any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in model.modules())
    return bool(in_products or (in_convolutions and has_convolutions))
