#!/usr/bin/env python3
"""takeover.py N OPERATOR [ARG...]

Lets the plain-kube baseline converge N Sites, and hands the cluster to OPERATOR. Exits 1 if a child is made again,
or if the Sites are then not edited and deleted as usual.
"""
import subprocess
import sys
import threading

import drive
from latency import HERE, control_plane

CHILDREN = drive.CONFIG_MAPS, drive.DEPLOYMENTS, drive.SERVICES


def main(folder, count, command):
    kubeconfig, world, names = folder / "kubeconfig", {}, [f"site-{i}" for i in range(count)]
    api = drive.Api(kubeconfig)
    api.install(drive.CRD)
    for path in drive.SITES, *CHILDREN:
        threading.Thread(target=api.mirror, args=[path, world], daemon=True).start()
    first, second = {"html": "one", "replicas": 1}, {"html": "two", "replicas": 2}

    def at(spec):
        return lambda: all(drive.site_converged(world, name, spec) for name in names)

    def each(method, path, body=lambda name: None):
        def act():
            for name in names:
                api(method, path.format(name), body(name))
        return act

    def uids():
        return [world[path][name]["metadata"]["uid"] for path in CHILDREN for name in names]

    site = {"apiVersion": "bench.example.com/v1", "kind": "Site", "spec": first}
    old = drive.Operator([subprocess.check_output([HERE / "build-baseline"], text=True).strip()], kubeconfig)
    new = drive.Operator(command, kubeconfig)
    try:
        old.start()
        drive.phase(old, "baseline", each("POST", drive.SITES, lambda name: {**site, "metadata": {"name": name}}), at(first))
        old.stop()
        before = uids()
        drive.phase(new, "takeover", new.start, lambda: new.lines >= count and at(first)())
        drive.phase(new, "update", each("PATCH", drive.SITES + "/{}", lambda _: {"spec": second}), at(second))
        remade = sum(a != b for a, b in zip(before, uids()))
        drive.phase(new, "delete", each("DELETE", drive.SITES + "/{}"), lambda: not world[drive.SITES])
    finally:
        old.stop()
        new.stop()
    print(f"{remade} of {len(before)} children were made again")
    return remade > 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with control_plane() as plane:
        sys.exit(main(plane, int(sys.argv[1]), sys.argv[2:]))
