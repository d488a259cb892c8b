"""The dense peaks of some cards, in TFLOP/s, for MFU.

They are the vendors' figures as stas00/ml-engineering and torchtitan list them. An MI250X's are of one die.
"""

import re

_PRECISIONS = ("bf16", "tf32", "fp32")  # The peak in fp16 is that in bf16.
# The first pattern that matches the card's name counts.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    r"H[12]00 NVL": (835, 417.5, 60),
    r"H100.*PCIe": (756, 378, 51),
    r"\b(H100|G?H200)\b": (989, 494.5, 67),
    r"\bB200\b": (2250, 1125, 80),
    r"\bA100\b": (312, 156, 19.5),
    r"\bA10\b": (125, 62.5, 31.2),
    r"\bL40S\b": (362, 183, 91.6),
    r"\bL4\b": (121, 60, 30.3),
    r"\bV100-SXM": (125, None, 15.7),
    r"\bT4\b": (65, None, 8.1),
    r"\bRTX 4090$": (165, 82.6, 82.6),
    r"\bMI250X": (191.5, None, 24),
    r"\bMI300X\b": (1307, 653.7, 163.4),
}


def peak_tflops(card_name: str, precision: str) -> float | None:
    peaks = next((each for pattern, each in _PEAKS.items() if re.search(pattern, card_name, re.IGNORECASE)), None)
    by_precision = dict(zip(_PRECISIONS, peaks or (), strict=False))
    if precision == "tf32" and not by_precision.get("tf32"):  # A card that lacks it computes in fp32.
        precision = "fp32"
    return by_precision.get("bf16" if precision == "fp16" else precision)
