"""One primary is edited while many others keep the operator's workers busy."""
import base64
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.objects import create_sites, create_widgets, is_converged, names, path, time_site_edit, time_widget_edit
from harness.operator import Operator
from harness.plane import Plane
from harness.table import SECONDS, Row, Unmeasured
from harness.waiting import each, time_until, wait_for

STUCK, WEBHOOK_TIMEOUT, EDITS, CAP = 64, 5, 10, 20
FAN_OUTS, FAN_OUT_CAP, FAN_OUT_SLACK = 3, 60, 1.25


@contextmanager
def silent_webhook(plane):
    """Guards the ConfigMaps whose names start with "stuck" by a webhook that reads each review and never answers."""
    called, stop = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            called.set()
            stop.wait()

    def is_called():
        probe = {"metadata": {"name": "stuck-probe"}}
        plane.api.attempt("POST", path("configmaps", "default") + "?dryRun=All", probe, unless=(500,))
        return called.is_set()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.certificate, plane.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.socket.listen(STUCK)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            plane.api("POST", "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", {
                "metadata": {"name": "silent"}, "webhooks": [{
                    "name": "silent.bench.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
                    "timeoutSeconds": WEBHOOK_TIMEOUT,
                    "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}/",
                                     "caBundle": base64.b64encode(plane.certificate.read_bytes()).decode()},
                    "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"],
                               "operations": ["CREATE", "UPDATE"]}],
                    "matchConditions": [{"name": "stuck", "expression": "object.metadata.name.startsWith('stuck')"}]}]})
            wait_for("the webhook to be called", is_called)
            yield
        finally:
            stop.set()
            server.shutdown()


def edit_among_retries(operator):
    """Returns the time of the slowest edit of a healthy Site, and how many writes of the others failed meanwhile."""
    api, times = operator.plane.api, []

    def failures():
        return [request for request in operator.requests() if request.resource == "configmaps" and request.code >= 500]

    create_sites(api, "default", ["healthy"])
    wait_for("the healthy Site", lambda: is_converged(api, "default", "healthy"))
    create_sites(api, "default", names("stuck", STUCK))
    wait_for("each stuck Site to fail once", lambda: len({request.name for request in failures()}) == STUCK, pause=0.25)
    before = len(failures())
    while len(times) < EDITS and sum(times) < CAP:
        time.sleep(1)
        times.append(time_site_edit(api, "default", "healthy", CAP, pause=0.05))
    return max(times), len(failures()) - before


def dead_webhook(bench):
    # The two operators mostly wait for the webhook, so they run at the same time.
    with ExitStack() as stack:
        operators = []
        for command in bench.site, bench.baseline:
            plane = stack.enter_context(Plane())
            stack.enter_context(silent_webhook(plane))
            operators.append(stack.enter_context(Operator(plane, command)))
        (ours, our_retries), (theirs, their_retries) = each(edit_among_retries, operators)
    yield Row(f"Slowest edit of a healthy Site, while {STUCK} others retry", ours, 1, SECONDS, theirs)
    yield Row("Retries of the others meanwhile", our_retries, 1, baseline=their_retries, at_least=True)


def measure_fan_out(operator, referrers):
    """Edits the Secret, and meanwhile the unrelated Widget. Returns the times of the fan-out and the slowest edit."""
    api, began, edits = operator.plane.api, time.time(), []

    def writes():
        return {write.name: write.ended for write in operator.writes("configmaps", began) if write.name != "unrelated"}

    def edit_unless_over():
        if len(writes()) == referrers:
            return True
        edits.append(time_widget_edit(api, "default", "unrelated", CAP))

    api("PATCH", path("secrets", "default", "shared"), {"stringData": {"token": str(began)}})
    wait_for("the fan-out to begin", writes, pause=0.01)
    waited = time_until(edit_unless_over, FAN_OUT_CAP, pause=0.5)
    total = waited if isinstance(waited, Unmeasured) else max(writes().values()) - began
    return total, max(edits, default=Unmeasured("the fan-out was over first"))


def measure_fan_outs(plane, command, referrers):
    """Returns the time of the fastest of a few fan-outs, and of the slowest unrelated edit in any of them."""
    with Operator(plane, command, "default") as operator:
        wait_for("a write for each Widget", lambda: operator.written("configmaps") == referrers + 1, pause=0.25)
        time.sleep(1)
        totals, edits = zip(*(measure_fan_out(operator, referrers) for _ in range(FAN_OUTS)))
    return min(totals), max(edits)


def fan_out(bench):
    referrers = bench.scaled(2000)
    with Plane() as plane:
        plane.api("POST", path("secrets", "default"), {"metadata": {"name": "shared"}})
        create_widgets(plane.api, "default", names("referrer", referrers), secret="shared")
        create_widgets(plane.api, "default", ["unrelated"])
        # The plain operator goes second, because it writes at its start whether or not the ConfigMaps exist.
        (our_total, our_edit), (their_total, their_edit) = (
            measure_fan_outs(plane, [*bench.widgets, variant], referrers) for variant in ("referring", "plain"))
    yield Row(f"Slowest unrelated edit, while a Secret's edit reaches {referrers:,} primaries",
              our_edit, 1, SECONDS, their_edit)
    yield Row(f"Time of the fan-out, within {FAN_OUT_SLACK} times the baseline's",
              our_total, their_total * FAN_OUT_SLACK, SECONDS, their_total)
