"""Waits for conditions, and runs things side by side."""
import time
from concurrent.futures import ThreadPoolExecutor

from .table import Unmeasured


def time_until(condition, cap, pause=0.02):
    """Returns how many seconds it takes for `condition` to hold, or an Unmeasured after `cap` seconds."""
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > cap:
            return Unmeasured(f"not within {cap:g} s")
        time.sleep(pause)
    return time.monotonic() - began


def wait_for(what, condition, cap=120, pause=0.05):
    """Waits for a step of a shape's set-up, and raises an error if it does not happen."""
    if isinstance(time_until(condition, cap, pause), Unmeasured):
        raise TimeoutError(f"waited {cap} s for {what}")


def each(function, items, threads=4):
    """Calls `function` for each item from several threads, and returns the results in order."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
