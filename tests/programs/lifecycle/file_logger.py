"""A logger that the tests can read while the job runs."""

from itwin_profile.loggers import Logger


class FileLogger(Logger):
    def log(self, item, identifier, kind="metric", step=None, batch_idx=None, **kwargs):
        with open("logged.txt", "a") as file:
            print(identifier, step, item, file=file)
