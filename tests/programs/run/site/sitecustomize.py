"""The user's own, which ours must not hide."""

MARK = "theirs"
