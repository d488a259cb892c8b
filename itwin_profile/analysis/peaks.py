"""The dense peaks of some cards, in TFLOP/s, for MFU.

They are from the vendors' data sheets, without sparsity, and on GeForce cards with sums in fp32 as torch makes them.
"""

import re
from typing import NamedTuple


class _Peaks(NamedTuple):
    """One card's rates of matrix products."""

    half: float  # bf16 and fp16
    tf32: float | None  # A card that lacks it computes in fp32.
    fp32: float


_ONE_DIE = r"\bMI250X"  # Each of its two dies is a whole GPU to torch, though they share a power sensor.
_VIRTUAL = r"\bGRID\b|-\d+[ABCQ]\b"  # A vGPU, as in "A10-24Q", gets an unknown share of its card.
# The first pattern that matches the card's name counts.
_PEAKS = {
    r"\bGB[23]00\b": _Peaks(2500, 1250, 80),
    r"\bB200\b": _Peaks(2250, 1125, 80),
    r"\bB300\b": _Peaks(2250, 1125, 75),
    r"\bH[128]00 NVL": _Peaks(835, 417.5, 60),
    r"\bH[18]00.*PCIe": _Peaks(756, 378, 51),
    r"\b(H[18]00|G?H200)\b": _Peaks(989, 494.5, 67),
    r"\bH20\b": _Peaks(148, 74, 44),
    r"\bA[18]00\b": _Peaks(312, 156, 19.5),
    r"\bA40\b": _Peaks(149.7, 74.8, 37.4),
    r"\bA30\b": _Peaks(165, 82, 10.3),
    r"\bA10G\b": _Peaks(70, 35, 35),
    r"\bA10\b": _Peaks(125, 62.5, 31.2),
    r"\bL40S\b": _Peaks(362, 183, 91.6),
    r"\bL40\b": _Peaks(181, 90.5, 90.5),
    r"\bL4\b": _Peaks(121, 60, 30.3),
    r"\bV100-SXM": _Peaks(125, None, 15.7),
    r"\bV100-PCIE": _Peaks(112, None, 14),
    r"\bT4\b": _Peaks(65, None, 8.1),
    r"\bRTX PRO 6000 Blackwell Max-Q": _Peaks(438.9, 219.5, 109.7),
    r"\bRTX PRO 6000 Blackwell Workstation": _Peaks(503.8, 251.9, 126),
    r"\bRTX 6000 Ada": _Peaks(364.2, 182.1, 91.1),
    r"\bRTX A6000$": _Peaks(154.8, 77.4, 38.7),
    r"\bRTX 5090$": _Peaks(209.5, 104.8, 104.8),
    r"\bRTX 4090$": _Peaks(165, 82.6, 82.6),
    r"\bRTX 3090$": _Peaks(71, 35.6, 35.6),
    r"\bMI355X\b": _Peaks(2516.6, None, 157.3),
    r"\bMI3(00|25)X\b": _Peaks(1307, 653.7, 163.4),
    r"\bMI300A\b": _Peaks(980.6, 490.3, 122.6),
    _ONE_DIE: _Peaks(191.5, None, 47.9),
    r"\bMI210\b": _Peaks(181, None, 45.3),
}


def peak_tflops(card_name: str, precision: str, is_shared: bool = False) -> float | None:
    """None for an unknown card, and for a part of one. `is_shared` says that its sensor serves other devices too."""

    def is_named(pattern: str) -> bool:
        return re.search(pattern, card_name, re.IGNORECASE) is not None

    if is_named(_VIRTUAL) or (is_shared and not is_named(_ONE_DIE)):
        return None
    peaks = next((peaks for pattern, peaks in _PEAKS.items() if is_named(pattern)), None)
    if peaks is None:
        return None
    return {"bf16": peaks.half, "fp16": peaks.half, "tf32": peaks.tf32 or peaks.fp32, "fp32": peaks.fp32}.get(precision)
