"""A folder for PYTHONPATH, which stands in for `itwin_profile.pth` where the package is not installed."""
