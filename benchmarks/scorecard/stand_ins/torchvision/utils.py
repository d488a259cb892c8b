from planting import Ignored


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Ignored
