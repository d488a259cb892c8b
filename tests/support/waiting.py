import time


def wait_until(condition, what, timeout_s=180):
    """Return the condition's first true value. The limit is generous: it only ends a test that has failed."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value
