"""Plumbing that every process uses: logging, redaction, retries, units, child processes and ranks."""
