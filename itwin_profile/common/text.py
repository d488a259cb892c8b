"""Keeps a user's text plain text in a file, a terminal or a spreadsheet."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def encodable(text: str) -> str:
    """Python hands on a name that is not UTF-8 with lone surrogates, which nothing can encode. This spells them out."""
    return text.encode(errors="backslashreplace").decode()


def for_terminal(text: str) -> str:
    """With its control characters spelt out, but for tabs and line ends."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", encodable(text))


def for_spreadsheet(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return encodable(f"'{text}" if is_formula else text)
