"""A folder for the PYTHONPATH of the ranks that Lightning launches, which it starts with plain `python`."""
