#!/usr/bin/env python3
"""Runs operators under shapes of load that the Site benchmark lacks, and prints a Markdown table.

Exits 1 if a row is past its limit, or if a shape could not be measured.
"""
import argparse
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "site"))

from compare import build, build_baseline
from harness.table import HEADING, Row, Unmeasured
from shapes import (balancing, busy_children, goaway, hot_objects, large_lists, namespaces, neighbours, sick_server,
                    threads, throttling)

# A shape is a function that takes a Bench and yields Rows.
SHAPES = {
    "hot-objects": hot_objects.hot_objects,
    "busy-children": busy_children.busy_children,
    "sick-server": sick_server.sick_server,
    "many-namespaces": namespaces.many_namespaces,
    "first-readiness": namespaces.first_readiness,
    "dead-webhook": neighbours.dead_webhook,
    "fan-out": neighbours.fan_out,
    "few-seats": throttling.few_seats,
    "large-objects": large_lists.large_objects,
    "few-bodies": large_lists.few_bodies,
    "blocking-handlers": threads.blocking_handlers,
    "many-children": threads.many_children,
    "goaway": goaway.goaway,
    "moves": balancing.moves,
    "shares": balancing.shares,
}


@dataclass
class Bench:
    """The commands that start the operators, and the size of the run."""
    site: list
    widgets: list
    baseline: list
    scale: float

    def scaled(self, count):
        return max(1, round(count * self.scale))


def rows_of(shape, bench):
    """Yields the shape's rows. If the shape breaks off, the last row is a failure that says so."""
    try:
        yield from shape(bench)
    except Exception:
        traceback.print_exc()
        yield Row("The rest of this shape", Unmeasured("could not be measured"), limit=0)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"run only these, of: {', '.join(SHAPES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiply the numbers of objects by this")
    parser.add_argument("--site", metavar="PATH", help="a build of examples/site to use")
    parser.add_argument("--widgets", metavar="PATH", help="a build of the bench target `load` to use")
    parser.add_argument("--baseline", metavar="PATH", help="a build of the plain-kube Site operator to use")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.shapes if name not in SHAPES]:
        parser.error(f"no such shape: {', '.join(unknown)}")
    return arguments


def main():
    arguments = parse_arguments()
    bench = Bench(site=[arguments.site or build("--example", "site")],
                  widgets=[arguments.widgets or build("--bench", "load")],
                  baseline=[arguments.baseline or build_baseline(), "--tuned"],
                  scale=arguments.scale)
    # Exiting by an exception stops the servers and operators that are running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    print(HEADING, flush=True)
    failed, times = False, []
    for name in arguments.shapes or SHAPES:
        began = time.monotonic()
        for row in rows_of(SHAPES[name], bench):
            print(row.markdown(name), flush=True)
            failed |= not row.passed
        times.append(f"{name} {time.monotonic() - began:.0f} s")
    print(f"\nTime taken: {', '.join(times)}", file=sys.stderr)
    return failed


if __name__ == "__main__":
    sys.exit(main())
