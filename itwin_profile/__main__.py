"""`python -m itwin_profile` is the command `itwin-profile`."""

from itwin_profile.cli import main

if __name__ == "__main__":
    main()
