"""Of two API servers, the one that an operator is connected to loses etcd.

That server still answers pings and keeps its watches open. A relay in front of each operator stands in for the load
balancer. The cases mostly wait, so they run at the same time.
"""
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness.objects import create_sites, names, time_site_edit
from harness.operator import Operator
from harness.plane import Plane
from harness.relay import Relay
from harness.table import Row
from harness.waiting import each, time_until, wait_for

SITES, REST, LIMIT = 20, 30, 60
WHOLE_SECONDS = "{:.0f} s"


@dataclass
class Servers:
    """A plane whose own API server stays healthy, and a second server that reaches etcd through `etcd_link`."""
    plane: Plane
    second_port: int
    etcd_link: Relay


@contextmanager
def two_servers():
    with Plane() as plane, Relay(plane.etcd_port) as link, plane.second_server(link.port) as port:
        yield Servers(plane, port, link)


class Case:
    """An operator that has converged its Sites through the second server."""

    def __init__(self, stack, servers, command, namespace, *, elect=False, has_healthy_server=True):
        self.servers, self.namespace, self.has_healthy_server = servers, namespace, has_healthy_server
        plane = servers.plane
        create_sites(plane.api, plane.namespace(namespace), names("site", SITES))
        self.balancer = stack.enter_context(Relay(servers.second_port))
        self.operator = stack.enter_context(Operator(plane, command, namespace, port=self.balancer.port, elect=elect))
        wait_for("the Sites", lambda: self.operator.written("sites/status") == SITES)

    def requests_per_connection(self, since):
        """Counts the requests in the REST seconds from `since`, other than the election's."""
        requests = [r for r in self.operator.requests(since) if r.resource != "leases" and r.began < since + REST]
        return len(requests) / len(self.balancer.connections)

    def time_reaction(self):
        """Returns how long the operator takes to serve an edit or, with no healthy server, to fail readiness."""
        if self.has_healthy_server:
            return time_site_edit(self.servers.plane.api, self.namespace, "site-0", LIMIT, pause=0.25)
        return time_until(lambda: self.operator.get("/readyz")[0] == 503, LIMIT, pause=0.25)


def sick_server(bench):
    with ExitStack() as stack:
        # The baseline watches every namespace, so it needs servers of its own.
        ours, theirs = stack.enter_context(two_servers()), stack.enter_context(two_servers())
        cases = baseline, alone, leader, stranded, stranded_leader = [
            Case(stack, theirs, bench.baseline, "baseline"),
            Case(stack, ours, bench.site, "alone"),
            Case(stack, ours, bench.site, "leader", elect=True),
            Case(stack, ours, bench.site, "stranded", has_healthy_server=False),
            Case(stack, ours, bench.site, "stranded-leader", elect=True, has_healthy_server=False)]

        time.sleep(2)
        rest_began = time.time()
        time.sleep(REST + 0.5)
        yield Row(f"Requests for each connection in {REST} s at rest, with {SITES} Sites, apart from the Lease",
                  max(case.requests_per_connection(rest_began) for case in cases[1:]), REST / 15, "{:.1f}",
                  baseline.requests_per_connection(rest_began))

        wait_for("readiness before the fault", lambda: all(case.operator.is_ready() for case in cases[1:]), cap=5)
        for case in cases:
            if case.has_healthy_server:
                case.balancer.target = case.servers.plane.port
        for servers in ours, theirs:
            servers.etcd_link.cut()
        taken = dict(zip(cases, each(Case.time_reaction, cases, threads=len(cases))))
        yield Row("Time to serve an edit, without election", taken[alone], LIMIT, WHOLE_SECONDS, taken[baseline])
        yield Row("Time to serve an edit, with election", taken[leader], LIMIT, WHOLE_SECONDS,
                  note="after losing the Lease" if leader.operator.leases_lost() else "")
        for case, election in (stranded, "without"), (stranded_leader, "with"):
            yield Row(f"With no healthy server, time until readiness fails, {election} election",
                      taken[case], LIMIT, WHOLE_SECONDS)
