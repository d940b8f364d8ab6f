"""API Priority and Fairness gives the operator three seats, and refuses whatever does not fit."""
import re
from dataclasses import dataclass

from harness.objects import create_sites, create_widgets, names
from harness.operator import Operator
from harness.plane import ACCOUNTS, Plane
from harness.table import SECONDS, Row, Unmeasured
from harness.waiting import time_until, wait_for

FLOW_CONTROL = "/apis/flowcontrol.apiserver.k8s.io/v1"
SEATS, SLACK, CAP, BASELINE_CAP = 3, 1.5, 30, 20
# The Lease is renewed every 2 s, so this allows for one refused renewal but not for two in a row.
LEASE_GAP = 5


@dataclass
class Run:
    seconds: float
    refusals_per_write: float
    lease_gap: float


def restrict(plane, account):
    """Sends every request of `account`, including those for the Lease, to a new priority level with three seats.

    Runs cannot share a level, because its Retry-After grows with the requests that it has recently refused.
    """
    # The server divides 600 seats among its own 245 shares and those that are added here, and rounds up.
    plane.api("POST", f"{FLOW_CONTROL}/prioritylevelconfigurations", {"metadata": {"name": account}, "spec": {
        "type": "Limited", "limited": {"nominalConcurrencyShares": 1, "lendablePercent": 0, "borrowingLimitPercent": 0,
                                       "limitResponse": {"type": "Reject"}}}})
    plane.api("POST", f"{FLOW_CONTROL}/flowschemas", {"metadata": {"name": account}, "spec": {
        "matchingPrecedence": 50, "priorityLevelConfiguration": {"name": account}, "rules": [{
            "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": ACCOUNTS, "name": account}}],
            "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
            "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"],
                               "clusterScope": True}]}]}})

    def is_in_force():
        conditions = plane.api("GET", f"{FLOW_CONTROL}/flowschemas/{account}")["status"].get("conditions", [])
        metrics = plane.api.open("GET", "/metrics").read().decode()
        seats = re.search(rf'flowcontrol_current_limit_seats{{priority_level="{account}"}} (\d+)', metrics)
        is_linked = any(condition["type"] == "Dangling" and condition["status"] == "False" for condition in conditions)
        return is_linked and seats and int(seats[1]) == SEATS

    wait_for(f"a priority level with {SEATS} seats", is_in_force, cap=30, pause=0.5)


def measure(operator, resource, objects, cap=CAP):
    """Runs the operator until it has written `objects` objects of `resource`. The time starts at its first write."""
    restrict(operator.plane, operator.account)
    with operator:
        waited = time_until(lambda: operator.written(resource) == objects, cap, pause=0.25)
        requests, lease_gap = operator.requests(), operator.longest_lease_gap()
    writes = [request for request in requests if request.is_write and request.resource not in ("leases", "events")]
    stored = [write for write in writes if write.succeeded]
    if not stored:
        return Run(waited, Unmeasured("nothing written"), lease_gap)
    seconds = max(write.ended for write in stored) - min(write.began for write in writes)
    refusals = sum(request.code == 429 for request in requests)
    return Run(waited if isinstance(waited, Unmeasured) else seconds, refusals / len(stored), lease_gap)


def rows(case, ours, reference, theirs=Run(None, None, None)):
    yield Row(f"{case}: refusals for each write", ours.refusals_per_write, 0.1, "{:.3f}", theirs.refusals_per_write)
    yield Row(f"{case}: time, within {SLACK} times that with `--concurrency {SEATS}`",
              ours.seconds, reference.seconds * SLACK, SECONDS, theirs.seconds)


def few_seats(bench):
    primaries, children = bench.scaled(300), bench.scaled(1500)
    with Plane() as plane:
        def run_sites(namespace, command, cap=CAP, **settings):
            create_sites(plane.api, plane.namespace(namespace), names("site", primaries))
            return measure(Operator(plane, command, namespace, elect=True, **settings), "sites/status", primaries, cap)

        def run_widgets(namespace, widgets, children, **settings):
            create_widgets(plane.api, plane.namespace(namespace), names("widget", widgets), children=children)
            operator = Operator(plane, [*bench.widgets, "sets"], namespace, elect=True, **settings)
            return measure(operator, "configmaps", widgets * children)

        # The baseline watches every namespace, so it goes first.
        theirs = run_sites("baseline", bench.baseline, BASELINE_CAP)
        sites = run_sites("sites", bench.site)
        yield from rows(f"{primaries} Sites", sites, run_sites("sites-by-three", bench.site, concurrency=SEATS), theirs)

        # A Site's three children are written at once, so only here does the reference never need a fourth seat.
        # The job must be longer than the one Retry-After of a second that the first refusals cost.
        widgets = run_widgets("widgets", children, 1)
        reference = run_widgets("widgets-by-three", children, 1, concurrency=SEATS)
        yield from rows(f"{children:,} primaries with one child each", widgets, reference)

        # `--concurrency` does not limit the writes of one set, so the set has the same reference.
        one_set = run_widgets("set", 1, children)
        yield from rows(f"One set of {children:,} children", one_set, reference)

    lease_gap = max(run.lease_gap for run in (sites, widgets, one_set))
    yield Row("Longest time between renewals of the Lease", lease_gap, LEASE_GAP, SECONDS)
