"""Reconciles keep the threads of the operator's runtime to themselves."""
import re
import time

from harness.objects import create_widgets, names
from harness.operator import Operator
from harness.plane import Plane
from harness.repeat import Repeat
from harness.table import SECONDS, Row, Unmeasured
from harness.waiting import time_until, wait_for

BLOCKERS, BLOCKING_CAP = 32, 40
# The kubelet gives a probe 1 s unless it is told otherwise. The limit is a quarter of that.
PROBE_LIMIT, PROBE_CAP = 0.25, 5
# The Lease is renewed every 2 s, so a gap of 3 s means that a renewal has waited for a handler.
LEASE_GAP = 3
# The most CPU time that a worker thread may spend before another of its tasks gets a turn.
STALL_LIMIT = 0.05


def prober(operator):
    """Times ten requests a second to /healthz."""
    def probe():
        began = time.monotonic()
        status, _ = operator.get("/healthz", timeout=PROBE_CAP)
        return time.monotonic() - began if status == 200 else Unmeasured(f"not within {PROBE_CAP} s")

    wait_for("the admin server", lambda: operator.get("/healthz", timeout=60)[0] == 200, pause=0.005)
    return Repeat(probe, rate=10, threads=2)


def blocking_handlers(bench):
    with Plane() as plane, Operator(plane, [*bench.widgets, "simple"], "default", elect=True, threads=2) as operator:
        wait_for("the Lease", lambda: operator.is_ready() and operator.writes("leases"))
        with prober(operator) as probes:
            create_widgets(plane.api, "default", names("sleeper", BLOCKERS), blockSeconds=1)
            taken = time_until(lambda: operator.written("configmaps") == BLOCKERS, BLOCKING_CAP, pause=0.25)
        lease_gap = operator.longest_lease_gap()
        warnings = [line for line in operator.log().splitlines()
                    if "WARN" in line and "block" in line and "sleeper-" in line]
    yield Row(f"Time to serve {BLOCKERS} primaries whose handlers each block one of two threads for 1 s",
              taken, BLOCKING_CAP, "{:.0f} s")
    yield Row("Slowest answer of `/healthz`", max(probes.results), PROBE_LIMIT, SECONDS)
    yield Row("Longest time between renewals of the Lease", lease_gap, LEASE_GAP, SECONDS)
    yield Row("Warnings that name a reconcile that blocks", len(warnings), 1, at_least=True)


def measure_pass(plane, command, namespace, expected_writes):
    """Runs one reconcile on one worker thread. Returns the slowest answer of /healthz, and the longest stall."""
    with Operator(plane, command, namespace, threads=1) as operator:
        with prober(operator) as probes:
            wait_for("the reconcile", lambda: "reconcile" in operator.output())
            time.sleep(0.5)
        if (writes := operator.written("configmaps")) != expected_writes:
            raise RuntimeError(f"the operator wrote {writes} children, and not {expected_writes}")
        return max(probes.results), max(map(float, re.findall(r"^stall (\S+)$", operator.output(), re.M)))


def many_children(bench):
    children = bench.scaled(3000)
    with Plane() as plane:
        for variant, writer in ("sets", "a workflow's set"), ("loops", "a handler's loop"):
            create_widgets(plane.api, plane.namespace(variant), ["parent"], children=children)
            command = [*bench.widgets, "--report-stalls", variant]
            # The first run writes the children. The second finds them unchanged, and so never waits for the server.
            answers, stalls = zip(*(measure_pass(plane, command, variant, writes) for writes in (children, 0)))
            case = f"{children:,} children in {writer}, on one worker thread"
            yield Row(f"{case}: slowest answer of `/healthz`", max(answers), PROBE_LIMIT, SECONDS)
            yield Row(f"{case}: longest stall of another task", max(stalls), STALL_LIMIT, "{:.3f} s")
