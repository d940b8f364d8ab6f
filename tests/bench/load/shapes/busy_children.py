"""The status of every Site's Deployment keeps changing while Sites are edited, and the API server is some way off."""
import time
from dataclasses import dataclass
from itertools import cycle
from statistics import median, quantiles

from harness.objects import create_sites, names, path, stamps
from harness.operator import Operator
from harness.plane import Plane
from harness.relay import Relay
from harness.repeat import Repeat
from harness.table import SECONDS, Row
from harness.waiting import wait_for

SITES, ROUND_TRIP, DURATION = 300, 0.01, 20
# These are per second, over all Sites.
STATUS_CHANGES, EDITS = 150, 10
MILLISECONDS = "{:.0f} ms"


@dataclass
class Costs:
    cpu: float
    requests: int
    calls: int
    latencies: list


def measure(plane, command, count):
    api, namespace, sites = plane.api, plane.namespace(f"busy-{next(stamps)}"), names("site", count)
    deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    changed, edited = cycle(sites), cycle(reversed(sites))

    def change_status():
        api("PATCH", f"{deployments}/{next(changed)}/status", {"status": {"replicas": next(stamps)}})

    def edit():
        site, stamp, began = next(edited), next(stamps), time.time()
        api("PATCH", path("sites", namespace, site), {"spec": {"html": f"edit {stamp}", "replicas": stamp}})
        return site, began

    def latencies(edits):
        """Returns the time from each edit to the write of the status, which comes last, or None if one is missing."""
        writes = operator.writes("sites/status", began)
        ends = [min((write.ended for write in writes if write.name == site and write.began > sent), default=None)
                for site, sent in edits]
        return None if None in ends else [(end - sent) * 1000 for end, (_, sent) in zip(ends, edits)]

    def calls():
        return operator.output().count("reconcile")

    with Relay(plane.port, ROUND_TRIP) as relay, Operator(plane, command, namespace, port=relay.port) as operator:
        create_sites(api, namespace, sites)
        wait_for("the Sites", lambda: operator.written("sites/status") >= count, pause=0.5)
        time.sleep(2)
        began, cpu_before, calls_before = time.time(), operator.cpu_seconds(), calls()
        with Repeat(change_status, STATUS_CHANGES, threads=4), Repeat(edit, EDITS) as editor:
            time.sleep(DURATION)
        wait_for("the edits", lambda: latencies(editor.results), pause=0.5)
        return Costs(operator.cpu_seconds() - cpu_before, len(operator.requests(began)), calls() - calls_before,
                     latencies(editor.results))


def compare(case, ours, theirs):
    yield Row(f"{case}: CPU time, within 0.75 of the baseline's", ours.cpu, 0.75 * theirs.cpu, SECONDS, theirs.cpu)
    yield Row(f"{case}: requests", ours.requests, theirs.requests, baseline=theirs.requests)
    yield Row(f"{case}: handler calls", ours.calls, theirs.calls, baseline=theirs.calls)
    for name, figure in ("median", median), ("95th percentile", lambda times: quantiles(times, n=20)[-1]):
        our_time, their_time = figure(ours.latencies), figure(theirs.latencies)
        yield Row(f"{case}: time to serve an edit, {name}", our_time, their_time, MILLISECONDS, their_time)


def busy_children(bench):
    runs = []
    for command in bench.site, [*bench.widgets, "quiet-site"], bench.baseline:
        # The baseline watches every namespace, so each operator gets a control plane of its own.
        with Plane() as plane:
            runs.append(measure(plane, command, bench.scaled(SITES)))
    default, quiet, theirs = runs
    yield from compare("By default", default, theirs)
    yield from compare("With `ignore_unread_status`", quiet, theirs)
