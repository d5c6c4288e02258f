"""Functions for workers, which must be able to import them."""

import os
import time

OURS = "REFOLD_TEST_PARENT"


def where(item):
    """The caller dawdles until a worker has taken a turn."""
    _, mark = item
    if os.environ[OURS] != str(os.getpid()):
        print("a worker may print")
        mark.touch()
    deadline = time.monotonic() + 30
    while not mark.exists():
        assert time.monotonic() < deadline, "no worker came"
        time.sleep(0.01)
    return os.getpid()


def dying_abroad(item):
    if where(item) != int(os.environ[OURS]):
        os._exit(1)
    return item[0]


def failing(item):
    where(item)
    return 1 // (item[0] - 39)
