"""The on-disk format, described in README.md beside this file."""
