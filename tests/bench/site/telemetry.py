#!/usr/bin/env python3
"""telemetry.py N ROUNDS OPERATOR [ARG...]

Runs the site workload in turn with no exporter, and with every trace sent over OTLP and /metrics scraped each 5 s.
Prints the CPU that this adds. Exits 1 if that is 15% or more, or if a trace, a span or an attribute is lost.
"""
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from urllib.request import ProxyHandler, build_opener

from compare import measure

LIMIT = 0.15
# A Site has five reconciles. Four of them run three nodes and apply four objects, and two patch its finalizer.
SPANS_PER_SITE = {"pass": 5, "node": 12, "apply": 16, "patch": 2}
# These are the numbers of the fields in OTLP's protobuf messages.
RESOURCE_SPANS, SCOPE_SPANS, SPANS, NAME, DROPPED_ATTRIBUTES = 1, 2, 2, 5, 10

received = {"trace bytes": 0, "scrapes": 0}
# The spans are decoded after the runs, so that decoding takes no CPU time from them.
exports = []


def varint(message, at):
    value = shift = 0
    while True:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if message[at - 1] < 0x80:
            return value, at


def fields(message, number):
    """Yields each value that the field `number` has in a protobuf message."""
    at = 0
    while at < len(message):
        tag, at = varint(message, at)
        if tag & 7 == 0:
            value, at = varint(message, at)
        else:
            length, at = varint(message, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
            value, at = message[at:at + length], at + length
        if tag >> 3 == number:
            yield value


def count_spans():
    """Returns the number of spans by the first word of their name, and the number of attributes that they lost."""
    names, dropped = Counter(), 0
    for export in exports:
        for resource in fields(export, RESOURCE_SPANS):
            for scope in fields(resource, SCOPE_SPANS):
                for span in fields(scope, SPANS):
                    names[next(fields(span, NAME)).decode().split()[0]] += 1
                    dropped += sum(fields(span, DROPPED_ATTRIBUTES))
    return names, dropped


class Collector(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        exports.append(self.rfile.read(int(self.headers["Content-Length"])))
        received["trace bytes"] += len(exports[-1])
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def scrape(address):
    while True:
        time.sleep(5)
        with suppress(OSError):
            received["scrapes"] += b"lapstrake_" in build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read()


def main(count, rounds, command):
    collector = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    threading.Thread(target=scrape, args=[address], daemon=True).start()
    observed = ["env", f"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{collector.server_port}",
                f"LAPSTRAKE_ADMIN_ADDRESS={address}", *command]
    pairs = [[sum(row["cpu_s"] for row in measure(count, each).values()) for each in (command, observed)]
             for _ in range(rounds)]
    for plain, watched in pairs:
        print(f"CPU {plain:.2f} s with no exporter, {watched:.2f} s with both")
    added = median(watched / plain for plain, watched in pairs) - 1
    spans, dropped = count_spans()
    lost = [name for name, each in SPANS_PER_SITE.items() if spans[name] < each * count * rounds]
    print(f"added: {added:.0%}; received: {received}; spans: {dict(spans)}")
    print(f"too few spans: {lost or 'none'}; attributes dropped: {dropped}")
    return added >= LIMIT or bool(lost) or dropped > 0 or not received["scrapes"]


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
