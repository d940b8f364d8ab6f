"""Replicas with `--balance` join, leave and crash, and share many Sites."""
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness.objects import create_sites, edit_site, names
from harness.operator import Operator
from harness.plane import Plane
from harness.relay import Relay
from harness.table import SECONDS, Row
from harness.waiting import each, time_until, wait_for

SLOTS, LEASE_DURATION, RETRY_PERIOD, TRIALS = 256, 15, 2, 5


def until_even(replicas):
    def is_even():
        shares = [replica.slots_served() for replica in replicas]
        return sum(shares) == SLOTS and min(shares) >= SLOTS // len(replicas)
    wait_for("even shares", is_even, cap=300, pause=0.2)


def calls(replicas):
    return sum(replica.output().count("\n") for replica in replicas)


def until_calls(replicas, number):
    wait_for(f"{number} reconciles", lambda: calls(replicas) >= number, cap=1800, pause=1)


def time_to_take_over(taker, sites, event):
    """Returns the time from `event` until `taker` has reconciled as many more Sites as `sites`."""
    expected = calls([taker]) + sites
    event()
    return time_until(lambda: calls([taker]) >= expected, cap=60, pause=0.02)


def moves(bench):
    sites = bench.scaled(300)
    joins, leaves, crashes = [], [], []
    with Plane() as plane, Operator(plane, bench.site, balance="moves") as stayer:
        create_sites(plane.api, "default", names("site", sites))
        wait_for("the statuses", lambda: stayer.written("sites/status") == sites)
        for trial in range(2 * TRIALS):
            with Operator(plane, bench.site, balance="moves") as visitor:
                until_even([stayer, visitor])
                # The pause lets the visitor finish, and gives each trial another place in the retry period.
                time.sleep(2 + RETRY_PERIOD * trial / (2 * TRIALS))
                share = calls([visitor])
                joins.append(visitor.last_output_time() - min(write.began for write in visitor.writes("leases")))
                if trial % 2:
                    crashes.append(time_to_take_over(stayer, share, lambda: visitor.stop(gracefully=False)))
                else:
                    leaves.append(time_to_take_over(stayer, share, lambda: visitor.stop(gracefully=True)))
        rewrites = len(stayer.writes("configmaps")) - sites
    yield Row(f"Half of {sites} Sites move to a new replica: slowest of {len(joins)}", max(joins), 3, SECONDS)
    yield Row(f"They move back after SIGTERM: slowest of {TRIALS}", max(leaves), 3, SECONDS)
    yield Row(f"They move back after SIGKILL: slowest of {TRIALS}", max(crashes), LEASE_DURATION + 3, SECONDS)
    yield Row("ConfigMaps written because of these moves", rewrites, 0)


@dataclass
class Cost:
    """What a group of replicas has used. `memory` is the most that one of them has needed above its idle size."""
    memory: float
    cpu: float
    mebibytes_sent: float


@contextmanager
def group(plane, command, size, port, lease):
    with ExitStack() as stack:
        yield [stack.enter_context(Operator(plane, command, port=port, balance=lease)) for _ in range(size)]


def serve(command, size, sites):
    """Has `size` replicas create the dependents of `sites`, and then serve an edit of every tenth."""
    with Plane() as plane, Relay(plane.port) as relay, group(plane, command, size, relay.port, "shares") as replicas:
        until_even(replicas)
        idle = min(replica.peak_mebibytes() for replica in replicas)
        create_sites(plane.api, "default", sites)
        until_calls(replicas, len(sites))
        each(lambda name: edit_site(plane.api, "default", name), sites[::10])
        until_calls(replicas, len(sites) + len(sites[::10]))
        time.sleep(2)
        return Cost(memory=max(replica.peak_mebibytes() for replica in replicas) - idle,
                    cpu=sum(replica.cpu_seconds() for replica in replicas),
                    mebibytes_sent=relay.bytes_returned / 2**20)


def shares(bench):
    sites = names("site", bench.scaled(20000))
    one, four = (serve(bench.site, size, sites) for size in (1, 4))
    yield Row(f"{len(sites):,} Sites: peak memory above idle of the largest of four replicas, over that of one",
              four.memory / one.memory, 0.35, "{:.2f}", note=f"{four.memory:.0f} MiB and {one.memory:.0f} MiB")
    yield Row("CPU time of all four, over that of one", four.cpu / one.cpu, 2, "{:.2f}",
              note=f"{four.cpu:.0f} s and {one.cpu:.0f} s")
    yield Row("Bytes that the server sends to all four, over those to one", four.mebibytes_sent / one.mebibytes_sent,
              2, "{:.2f}", note=f"{four.mebibytes_sent:.0f} MiB and {one.mebibytes_sent:.0f} MiB")
