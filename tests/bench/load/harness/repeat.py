"""Repeats an action at a steady rate in the background."""
import threading
import time
from concurrent.futures import ThreadPoolExecutor


class Repeat:
    """Calls `action` `rate` times a second for the length of a `with` block.

    Afterwards, `results` has what the calls returned, and `reached` is the rate at which they were really made.
    The calls are spread over `threads` threads, so that one slow call does not delay the next.
    """

    def __init__(self, action, rate, threads=1):
        self.action, self.rate, self.threads = action, rate, threads
        self.results, self.stop = [], threading.Event()

    def __enter__(self):
        self.began, self.pool = time.monotonic(), ThreadPoolExecutor(self.threads)
        self.running = [self.pool.submit(self.run, self.began + index / self.rate) for index in range(self.threads)]
        return self

    def __exit__(self, *_):
        self.reached = len(self.results) / (time.monotonic() - self.began)
        self.stop.set()
        self.pool.shutdown()
        for thread in self.running:
            thread.result()

    def run(self, due):
        while not self.stop.wait(max(0, due - time.monotonic())):
            self.results.append(self.action())
            due = max(due + self.threads / self.rate, time.monotonic())
