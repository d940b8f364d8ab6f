"""An operator watches Secrets, and the namespace holds many large ones that have nothing to do with it."""
import base64
import os
import time

from harness.objects import create_widgets, names, path
from harness.operator import Operator
from harness.plane import Plane
from harness.relay import Relay
from harness.table import Row
from harness.waiting import wait_for

LIMIT, MEBIBYTES = 16, "{:.1f} MiB"
# Each has the number of Secrets at full scale, and the bytes of data in one.
SIZES = (500, 100_000), (50, 1_000_000)


def peaks(plane, command, namespace):
    """Returns the operator's peak memory once it has started, and once it has also listed the Secrets again."""
    with Relay(plane.port) as relay, Operator(plane, command, namespace, port=relay.port) as operator:
        def wait_for_list(since):
            def has_listed():
                requests = [r for r in operator.requests(since) if r.resource == "secrets" and r.succeeded]
                return requests and requests[-1].verb == "watch" and any(r.verb == "list" for r in requests)

            wait_for("a list of the Secrets, and then a watch", has_listed, cap=60)
            wait_for("readiness", operator.is_ready)

        wait_for_list(0)
        at_start = operator.peak_mebibytes()
        # A watch lists again if it loses its connection after a few seconds of silence.
        time.sleep(2.5)
        relay.cut()
        time.sleep(0.5)
        relay.target, restored = plane.port, time.time()
        wait_for_list(restored)
        return at_start, operator.peak_mebibytes()


def create_secrets(plane, namespace, number, size):
    """Returns the size of the Secrets' data in MiB, as a cache that holds JSON must store it."""
    data = base64.b64encode(os.urandom(size)).decode()
    for name in names("unrelated", number):
        plane.api("POST", path("secrets", namespace), {"metadata": {"name": name}, "data": {"blob": data}})
    return number * len(data) / 2**20


def large_objects(bench):
    whole, trimmed = ([*bench.widgets, variant] for variant in ("owning-secrets", "trimming-secrets"))
    with Plane() as plane:
        _, with_no_secrets = peaks(plane, whole, plane.namespace("empty"))
        for number, size in SIZES:
            number, namespace = bench.scaled(number), plane.namespace(f"secrets-{size}")
            data = create_secrets(plane, namespace, number, size)
            for variant, command, cached in ("cached whole", whole, data), ("with a transform", trimmed, 0):
                case = f"{number} Secrets of {size // 1000:,} KB, {variant}"
                for moment, peak in zip(("the start", "a relist"), peaks(plane, command, namespace)):
                    yield Row(f"{case}: memory beyond the cache at {moment}",
                              peak - with_no_secrets - cached, LIMIT, MEBIBYTES, note=f"peak {peak:.0f} MiB")


def serve_referring_widgets(plane, command, namespace, secrets):
    """Returns the peak memory of an operator whose Widgets refer to `secrets`, and its requests at rest."""
    for name in secrets:
        create_widgets(plane.api, namespace, [name], secret=name)
    with Operator(plane, command, namespace) as operator:
        wait_for("the ConfigMaps", lambda: operator.written("configmaps") == len(secrets))
        began = time.time()
        time.sleep(10)
        return operator.peak_mebibytes(), len(operator.requests(began))


def few_bodies(bench):
    command, (number, size) = [*bench.widgets, "on-demand"], SIZES[0]
    number = bench.scaled(number)
    used = names("unrelated", min(10, number))
    with Plane() as plane:
        with_none, _ = serve_referring_widgets(plane, command, plane.namespace("empty"), used)
        create_secrets(plane, plane.namespace("full"), number, size)
        peak, requests = serve_referring_widgets(plane, command, "full", used)
    yield Row(f"{number} Secrets of {size // 1000} KB, of which {len(used)} are used: memory beyond that with none",
              peak - with_none, 5, MEBIBYTES, note=f"peak {peak:.0f} MiB")
    yield Row("Requests in 10 s at rest", requests, 0)
