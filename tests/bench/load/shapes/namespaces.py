"""An operator watches five kinds in each of many namespaces, which it selects by label."""
import time
from dataclasses import dataclass
from itertools import pairwise

from harness.objects import create_widgets, names
from harness.operator import Operator
from harness.plane import Plane
from harness.relay import Relay
from harness.repeat import Repeat
from harness.table import SECONDS, Row, Unmeasured
from harness.waiting import each, time_until, wait_for

KINDS = "widgets", "configmaps", "deployments", "secrets", "services"
RENEW_DEADLINE, CAP, STARTS = 10, 90, 3


@dataclass
class Start:
    seconds: float
    cpu_seconds: float
    lists_per_watch: float
    lease_gap: float
    leases_lost: int


def create_namespaces(plane, prefix, number, size):
    """Creates namespaces with the label `size`, and a Widget in every tenth. Returns the number of Widgets."""
    namespaces = each(lambda name: plane.namespace(name, {"size": size}), names(prefix, number))
    return len(each(lambda namespace: create_widgets(plane.api, namespace, ["widget"]), namespaces[::10]))


def answered(operator, verb):
    """Returns the successful lists or watches of the five kinds. A list counts once, however many pages it has."""
    return [request for request in operator.requests() if request.verb == verb and request.resource in KINDS
            and request.succeeded and not request.is_later_page]


def is_watching(operator, namespaces):
    scopes = {(request.resource, request.namespace) for request in answered(operator, "watch") if request.namespace}
    return len(scopes) == namespaces * len(KINDS)


def measure_start(plane, command, namespaces, widgets):
    watches = namespaces * len(KINDS)
    with Operator(plane, command, elect=True) as operator:
        seconds = time_until(lambda: operator.written("configmaps") == widgets and is_watching(operator, namespaces),
                             CAP, pause=0.5)
        # Whatever the start has left to do, such as a second round of lists, is part of its cost.
        time.sleep(3)
        cpu_seconds = seconds if isinstance(seconds, Unmeasured) else operator.cpu_seconds()
        return Start(seconds, cpu_seconds, len(answered(operator, "list")) / watches, operator.longest_lease_gap(),
                     operator.leases_lost())


def many_namespaces(bench):
    few, many = bench.scaled(500), 4 * bench.scaled(500)
    with Plane() as plane:
        # The two runs have namespaces of their own, so that each has its Widgets' ConfigMaps to write.
        widgets = create_namespaces(plane, "few", few, "few")
        small = measure_start(plane, [*bench.widgets, "labelled", "size=few"], few, widgets)
        widgets = create_namespaces(plane, "many", many, "many")
        large = measure_start(plane, [*bench.widgets, "labelled", "size=many"], many, widgets)
    yield Row(f"Time to watch {len(KINDS)} kinds in {many:,} namespaces and serve them, with election",
              large.seconds, CAP, "{:.0f} s")
    yield Row("Times that the Lease was lost", large.leases_lost, 0)
    yield Row("Longest time between renewals of the Lease", large.lease_gap, RENEW_DEADLINE, SECONDS)
    yield Row("Lists for each watch", large.lists_per_watch, 1.01, "{:.2f}")
    measure = f"CPU time with {many:,} namespaces, over that with {few:,}"
    if isinstance(slower := max(small.seconds, large.seconds), Unmeasured):
        yield Row(measure, slower, 6, "{:.1f}")
    else:
        # Linear growth would make this 4, and quadratic growth 16.
        yield Row(measure, large.cpu_seconds / small.cpu_seconds, 6, "{:.1f}",
                  note=f"{large.cpu_seconds:.1f} s and {small.cpu_seconds:.1f} s")


def is_ready_too_soon(plane, command, namespaces):
    """Starts the operator, and tells whether /readyz answers 200 before the last list or goes back to 503."""
    with Relay(plane.port, round_trip=0.03) as relay, Operator(plane, command, port=relay.port) as operator:
        with Repeat(lambda: (operator.get("/readyz", timeout=CAP)[0], time.time()), rate=200) as probes:
            wait_for("every watch", lambda: is_watching(operator, namespaces), pause=0.5)
            wait_for("readiness", lambda: probes.results and probes.results[-1][0] == 200)
        first_lists = {(request.resource, request.namespace): request.began
                       for request in reversed(answered(operator, "list")) if request.namespace}
    statuses = [status for status, _ in probes.results]
    if 503 not in statuses:
        raise RuntimeError("no probe was answered while the operator started")
    first_ready = next(moment for status, moment in probes.results if status == 200)
    return first_ready < max(first_lists.values()) or (200, 503) in pairwise(statuses)


def first_readiness(bench):
    namespaces = bench.scaled(200)
    with Plane() as plane:
        create_namespaces(plane, "some", namespaces, "some")
        command = [*bench.widgets, "labelled", "size=some"]
        too_soon = sum(is_ready_too_soon(plane, command, namespaces) for _ in range(STARTS))
    yield Row(f"Of {STARTS} starts with {namespaces} labelled namespaces, those ready before the first complete sync",
              too_soon, 0)
