"""The API server answers one request in fifty with a GOAWAY, as it does to spread clients over its replicas."""
import os
import re
from contextlib import suppress
from pathlib import Path

from harness.objects import create_sites, names
from harness.operator import Operator
from harness.plane import Plane
from harness.repeat import Repeat
from harness.table import Row
from harness.waiting import time_until

CHANCE, CAP = 0.02, 90


def sockets(operator):
    """Returns the identities of the sockets that the operator has open."""
    found = set()
    for descriptor in Path(f"/proc/{operator.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(descriptor))
    return {target for target in found if target.startswith("socket:")}


def our_failures(operator):
    metrics = operator.get("/metrics")[1]
    passes = re.findall(r'^lapstrake_passes_total{.*outcome="(\w+)".*} (\d+)$', metrics, re.M)
    if not passes:
        raise RuntimeError("/metrics has no count of reconciles")
    return sum(int(count) for outcome, count in passes if outcome == "failed")


def their_failures(operator):
    return len(re.findall(r"^error: ", operator.log(), re.M))


def converge(command, sites, count_failures):
    """Returns the time until every Site has its status, the failed reconciles, and the sockets seen meanwhile."""
    with Plane(f"--goaway-chance={CHANCE}") as plane:
        create_sites(plane.api, "default", names("site", sites))
        with Operator(plane, command) as operator:
            with Repeat(lambda: sockets(operator), rate=10) as samples:
                taken = time_until(lambda: operator.written("sites/status") == sites, CAP, pause=0.5)
            return taken, count_failures(operator), len(set().union(*samples.results))


def goaway(bench):
    sites = bench.scaled(2000)
    our_time, ours, our_sockets = converge(bench.site, sites, our_failures)
    their_time, theirs, _ = converge(bench.baseline, sites, their_failures)
    yield Row(f"Time for {sites:,} Sites to converge at `--goaway-chance={CHANCE}`",
              our_time, CAP, "{:.0f} s", their_time)
    yield Row("Failed reconciles", ours, 0, baseline=theirs)
    # A Site takes five writes, so one GOAWAY is to be expected for ten Sites. Sampling misses some connections.
    yield Row("Connections seen, which shows that GOAWAYs were sent", our_sockets, sites / 50, at_least=True)
