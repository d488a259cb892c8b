"""The digits that training does not see, in two halves: one for validation, and one for the test."""

from torch.utils.data import Subset

from itwin_profile.trainer.digits import load_digits


def load(half: int) -> Subset:
    digits = load_digits("validation")
    return Subset(digits, range(half, len(digits), 2))
