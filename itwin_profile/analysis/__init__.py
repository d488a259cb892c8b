"""Recordings in, plain dataclasses out."""
