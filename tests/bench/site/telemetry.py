#!/usr/bin/env python3
"""telemetry.py N ROUNDS OPERATOR [ARG...]

Runs the site workload in turn with no exporter, and with every trace sent over OTLP and /metrics scraped each 5 s.
Prints the CPU that this adds.
"""
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from urllib.request import ProxyHandler, build_opener

from compare import measure

received = {"trace bytes": 0, "scrapes": 0}


class Collector(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        received["trace bytes"] += len(self.rfile.read(int(self.headers["Content-Length"])))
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
    print(f"added: {median(watched / plain for plain, watched in pairs) - 1:.0%}; received: {received}")
    return not all(received.values())


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
