"""What `itwin-profile doctor` looks at."""
