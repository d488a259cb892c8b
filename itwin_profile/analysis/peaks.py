"""The dense peaks of some cards, in TFLOP/s, and their memory's bandwidth.

They are from the vendors' data sheets, without sparsity, and on GeForce cards with sums in fp32 as torch makes them.
"""

import re
from typing import NamedTuple


class Peaks(NamedTuple):
    """One card's rates of matrix products."""

    half: float  # bf16 and fp16
    tf32: float | None  # A card that lacks it computes in fp32.
    fp32: float
    TB_per_s: float

    def tflops(self, precision: str) -> float | None:
        return {"bf16": self.half, "fp16": self.half, "tf32": self.tf32 or self.fp32, "fp32": self.fp32}.get(precision)


_ONE_DIE = r"\bMI250X"  # Each of its two dies is a whole GPU to torch, though they share a power sensor.
_VIRTUAL = r"\bGRID\b|-\d+[ABCQ]\b"  # A vGPU, as in "A10-24Q", gets an unknown share of its card.
# The first pattern that matches the card's name counts.
_PEAKS = {
    r"\bGB[23]00\b": Peaks(2500, 1250, 80, 8),
    r"\bB200\b": Peaks(2250, 1125, 80, 8),
    r"\bB300\b": Peaks(2250, 1125, 75, 8),
    r"\bH[128]00 NVL": Peaks(835, 417.5, 60, 3.9),
    r"\bH[18]00.*PCIe": Peaks(756, 378, 51, 2),
    r"\bG?H200\b": Peaks(989, 494.5, 67, 4.8),
    r"\bH[18]00\b": Peaks(989, 494.5, 67, 3.35),
    r"\bH20\b": Peaks(148, 74, 44, 4),
    r"\bA[18]00\b": Peaks(312, 156, 19.5, 2.04),
    r"\bA40\b": Peaks(149.7, 74.8, 37.4, 0.696),
    r"\bA30\b": Peaks(165, 82, 10.3, 0.933),
    r"\bA10G\b": Peaks(70, 35, 35, 0.6),
    r"\bA10\b": Peaks(125, 62.5, 31.2, 0.6),
    r"\bL40S\b": Peaks(362, 183, 91.6, 0.864),
    r"\bL40\b": Peaks(181, 90.5, 90.5, 0.864),
    r"\bL4\b": Peaks(121, 60, 30.3, 0.3),
    r"\bV100-SXM": Peaks(125, None, 15.7, 0.9),
    r"\bV100-PCIE": Peaks(112, None, 14, 0.9),
    r"\bT4\b": Peaks(65, None, 8.1, 0.32),
    r"\bRTX PRO 6000 Blackwell Max-Q": Peaks(438.9, 219.5, 109.7, 1.79),
    r"\bRTX PRO 6000 Blackwell Workstation": Peaks(503.8, 251.9, 126, 1.79),
    r"\bRTX 6000 Ada": Peaks(364.2, 182.1, 91.1, 0.96),
    r"\bRTX A6000$": Peaks(154.8, 77.4, 38.7, 0.768),
    r"\bRTX 5090$": Peaks(209.5, 104.8, 104.8, 1.79),
    r"\bRTX 4090$": Peaks(165, 82.6, 82.6, 1.01),
    r"\bRTX 3090$": Peaks(71, 35.6, 35.6, 0.936),
    r"\bMI355X\b": Peaks(2516.6, None, 157.3, 8),
    r"\bMI3(00|25)X\b": Peaks(1307, 653.7, 163.4, 5.3),
    r"\bMI300A\b": Peaks(980.6, 490.3, 122.6, 5.3),
    _ONE_DIE: Peaks(191.5, None, 47.9, 1.64),
    r"\bMI210\b": Peaks(181, None, 45.3, 1.64),
}


def peak_tflops(card_name: str, precision: str, is_shared: bool = False) -> float | None:
    peaks = peaks_of(card_name, is_shared)
    return peaks.tflops(precision) if peaks else None


def peaks_of(card_name: str, is_shared: bool = False) -> Peaks | None:
    """None for an unknown card, and for a part of one. `is_shared` says that its sensor serves other devices too."""

    def is_named(pattern: str) -> bool:
        return re.search(pattern, card_name, re.IGNORECASE) is not None

    if is_named(_VIRTUAL) or (is_shared and not is_named(_ONE_DIE)):
        return None
    return next((peaks for pattern, peaks in _PEAKS.items() if is_named(pattern)), None)
