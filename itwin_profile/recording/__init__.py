"""The on-disk format, described in docs/recording.md."""
