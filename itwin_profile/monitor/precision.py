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


def tf32_users(torch: Any) -> set[str]:
    """Matrix products use it where they are allowed to, and convolutions unless they are forbidden."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(torch.backends, "fp32_precision"):  # From torch 2.9, the older flags raise once these are set.
        uses = {"products": matmul.fp32_precision == "tf32", "convolutions": cudnn.conv.fp32_precision == "tf32"}
    else:
        uses = {"products": matmul.allow_tf32, "convolutions": cudnn.allow_tf32}
    return {name for name, is_used in uses.items() if is_used}


def forbids_tf32(torch: Any) -> bool:
    """Whether the script has asked for full precision. Before torch 2.9, only the flag of convolutions shows that."""
    is_explicit = hasattr(torch.backends, "fp32_precision") and torch.backends.cuda.matmul.fp32_precision == "ieee"
    return is_explicit or "convolutions" not in tf32_users(torch)


def _uses_tf32(torch: Any, model: Any) -> bool:
    has_convolutions = any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in model.modules())
    return bool(tf32_users(torch) & ({"products", "convolutions"} if has_convolutions else {"products"}))
