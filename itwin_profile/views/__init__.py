"""Analysis results, for people: terminal, figures, report, exports."""
