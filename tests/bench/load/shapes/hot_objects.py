"""Somebody else keeps writing an annotation on a Site or on its ConfigMap, and the API server is some way off."""
import time
from collections import Counter
from dataclasses import dataclass

from harness.objects import create_sites, edit_site, is_converged, names, path, stamps, time_site_edit
from harness.operator import Operator
from harness.plane import Plane
from harness.relay import Relay
from harness.repeat import Repeat
from harness.table import SECONDS, Row, Unmeasured
from harness.waiting import wait_for

# Each has the other writer's writes per second, and the round trip to the server in milliseconds.
SETTINGS = (20, 10), (50, 30)
EDITS, RACES, CAP = 5, 8, 5


@dataclass
class Edits:
    slowest: float
    most_requests: int
    writer_rate: float


def hot_writer(api, target, rate):
    def write():
        # The object is missing for a moment while it is replaced.
        api.attempt("PATCH", target, {"metadata": {"annotations": {"beat": str(next(stamps))}}}, unless=(404, 409))

    return Repeat(write, rate, threads=4)


def converged_sites(api, prefix, number):
    sites = names(f"{prefix}-{next(stamps)}", number)
    create_sites(api, "default", sites)
    wait_for("the Sites", lambda: all(is_converged(api, "default", site) for site in sites))
    return sites


def measure_edits(plane, command, hot_resource, rate, round_trip):
    """Edits a Site a few times. Each edit needs one write to the ConfigMap, and one to the Site's status."""
    api, times, counts = plane.api, [], []
    with Relay(plane.port, round_trip / 1000) as relay, Operator(plane, command, port=relay.port) as operator:
        [site] = converged_sites(api, "edited", 1)
        with hot_writer(api, path(hot_resource, "default", site), rate) as writer:
            time.sleep(0.3)
            while len(times) < EDITS and not any(isinstance(taken, Unmeasured) for taken in times):
                began = time.time()
                times.append(time_site_edit(api, "default", site, CAP))
                # Requests that follow the write are part of its cost.
                time.sleep(0.3)
                requests = [request for request in operator.requests(began) if request.name == site]
                counts += Counter(request.resource.partition("/")[0] for request in requests).values()
    return Edits(max(times), max(counts, default=Unmeasured("none sent")), writer.reached)


def replace(api, site):
    """Puts somebody else's ConfigMap in the place of the Site's. Returns a test of whether that was written to."""
    # It has no owner, or else the server would refuse a second controller reference and so hide a stray write.
    stranger = {"metadata": {"name": site}}
    # The operator may make its own ConfigMap again between the two requests.
    while not api.attempt("POST", path("configmaps", "default"), stranger, unless=(409,)):
        api("DELETE", path("configmaps", "default", site))
    return lambda child: "data" in child


def orphan(api, site):
    """Orphans the Site's ConfigMap as the garbage collector would. Returns a test of whether that was undone."""
    api("DELETE", path("sites", "default", site), {"propagationPolicy": "Orphan"})
    api("PATCH", path("configmaps", "default", site), {"metadata": {"ownerReferences": None}})
    return lambda child: "ownerReferences" in child["metadata"]


def count_harm(plane, command, disturb):
    """Disturbs hot ConfigMaps at different moments of an edit, and counts those that the operator then harms."""
    api, (rate, round_trip), tests = plane.api, SETTINGS[-1], {}
    with Relay(plane.port, round_trip / 1000) as relay, Operator(plane, command, port=relay.port):
        for index, site in enumerate(converged_sites(api, "raced", RACES)):
            target = path("configmaps", "default", site)
            with hot_writer(api, target, rate):
                time.sleep(0.05)
                edit_site(api, "default", site)
                time.sleep(index * 0.025)
                tests[target] = disturb(api, site)
                time.sleep(0.15)
        time.sleep(1)
    return sum(is_harmed(api("GET", target)) for target, is_harmed in tests.items())


def hot_objects(bench):
    with Plane() as plane:
        shares = []
        for rate, round_trip in SETTINGS:
            for role, resource in ("primary", "sites"), ("child", "configmaps"):
                ours, theirs = (measure_edits(plane, command, resource, rate, round_trip)
                                for command in (bench.site, bench.baseline))
                case = f"The {role} is written {rate} times a second, {round_trip} ms away"
                yield Row(f"{case}: slowest of {EDITS} edits", ours.slowest, 1, SECONDS, theirs.slowest)
                yield Row(f"{case}: most requests for one write", ours.most_requests, 5, baseline=theirs.most_requests)
                shares.append((ours.writer_rate / rate, theirs.writer_rate / rate))
        ours, theirs = map(min, zip(*shares))
        yield Row("Lowest share of its rate that the other writer reached", ours, 0.9, "{:.0%}", theirs, at_least=True)
        for harm, disturb in ("writes that land on another uid", replace), ("orphanings undone", orphan):
            ours, theirs = (count_harm(plane, command, disturb) for command in (bench.site, bench.baseline))
            yield Row(f"Of {RACES} races with the edit of a hot child, {harm}", ours, 0, baseline=theirs)
