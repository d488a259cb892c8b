"""Shows that it ran."""

print("ran")
