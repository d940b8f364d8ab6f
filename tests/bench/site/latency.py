#!/usr/bin/env python3
"""latency.py N OPERATOR [ARG...]

On one control plane with N Sites, measures how soon an edit is served:

- at rest, by OPERATOR and by the tuned baseline in turn: from the server's receiving the edit to its answering the
  write of the ConfigMap, as the audit log has them;
- during a restart of OPERATOR: how much of the backlog has had its pass by then.

Exits 1 if OPERATOR's median or 99th percentile is the worse, or if an edit waits for a tenth of the backlog.
"""
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from itertools import count as counter
from pathlib import Path
from statistics import quantiles

import drive

HERE = Path(__file__).resolve().parent
TURNS, EDITS, PAUSE, LINE = 4, 250, 0.02, len("reconcile\n")
stamps = counter()


def until(condition):
    deadline = time.monotonic() + drive.TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"no progress after {drive.TIMEOUT} s")
        time.sleep(0.001)


@contextmanager
def running(command, folder):
    """Gives a function that counts the operator's passes. Its output goes to a file, whose size never lags."""
    with open(folder / "passes", "w") as passes:
        process = subprocess.Popen(command, stdout=passes, stderr=subprocess.DEVNULL,
                                   env={**os.environ, "KUBECONFIG": str(folder / "kubeconfig")})
    try:
        yield lambda: (folder / "passes").stat().st_size // LINE
    finally:
        process.terminate()
        process.wait()


def settle(passes, count):
    until(lambda: passes() >= count)
    seen = None
    while seen != (seen := passes()):
        time.sleep(3)


def edit(api, name):
    html = f"<h1>{next(stamps)}</h1>"
    api("PATCH", f"{drive.SITES}/{name}", {"spec": {"html": html}})
    return html


def at_rest(api, folder, names):
    with open(folder / "audit.log") as audit:
        audit.seek(0, os.SEEK_END)
        for name in names:
            edit(api, name)
            time.sleep(PAUSE)
        time.sleep(1)
        events = [event for event in map(json.loads, audit) if event["verb"] == "patch"]

    def times(resource, field):
        return {event["objectRef"]["name"]: datetime.fromisoformat(event[field]) for event in reversed(events)
                if event["objectRef"]["resource"] == resource and "subresource" not in event["objectRef"]}

    edited, written = times("sites", "requestReceivedTimestamp"), times("configmaps", "stageTimestamp")
    return [(written[name] - edited[name]).total_seconds() * 1000 for name in names]


def during_restart(api, passes, name):
    until(passes)
    html = edit(api, name)
    until(lambda: api("GET", f"{drive.CONFIG_MAPS}/{name}")["data"]["index.html"] == html)
    return passes()


def measure(folder, count, command, baseline):
    api, names = drive.Api(folder / "kubeconfig"), sorted(f"site-{i}" for i in range(count))
    api.install(drive.CRD)
    with running(command, folder) as passes, ThreadPoolExecutor(drive.WRITERS) as pool:
        site = {"apiVersion": "bench.example.com/v1", "kind": "Site", "spec": {"html": "", "replicas": 1}}
        list(pool.map(lambda name: api("POST", drive.SITES, {**site, "metadata": {"name": name}}), names))
        settle(passes, count)
    ours, theirs, ahead = [], [], []
    for _ in range(TURNS):
        for operator, delays in (command, ours), (baseline, theirs):
            api = drive.Api(folder / "kubeconfig")  # the server closes a connection that has been idle
            api("GET", f"{drive.SITES}/{names[0]}")
            with running(operator, folder) as passes:
                if operator is command:
                    ahead.append(during_restart(api, passes, names[-1]))
                settle(passes, count)
                delays += at_rest(api, folder, names[:EDITS])
    ours, theirs = (quantiles(delays, n=100) for delays in (ours, theirs))
    for label, place in ("median", 49), ("99th percentile", 98):
        print(f"edit to write, {label}: {ours[place]:.1f} ms, baseline {theirs[place]:.1f} ms")
    print(f"passes of the {count} in the backlog that ran before an edit was served: {ahead}")
    return ours[49] > theirs[49] or ours[98] > theirs[98] or max(ahead) >= count / 10


@contextmanager
def control_plane():
    with tempfile.TemporaryDirectory() as folder:
        settings = {**os.environ, "CONTROLLERS": "", "API_FLAGS": drive.api_flags(Path(folder))}
        subprocess.run([HERE / "cluster", "up", folder], env=settings, stdout=subprocess.DEVNULL, check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run([HERE / "cluster", "down", folder])


def main(count, command):
    baseline = [subprocess.check_output([HERE / "build-baseline"], text=True).strip(), "--tuned"]
    with control_plane() as folder:
        return measure(folder, count, command, baseline)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
