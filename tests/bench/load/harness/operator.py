"""An operator's process, and what can be seen of it from outside."""
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from itertools import count, pairwise
from pathlib import Path

from .plane import free_port
from .table import Unmeasured

serial_numbers = count()


class Operator:
    """Runs an operator for the length of a `with` block, under a service account and with a Lease of its own.

    `namespace` is the one that it watches, or None for all. `port` is where it finds the API server, if that is not
    the plane's own port. Operators with the same `balance` share the Leases of that name, under `--balance`.
    lapstrake's settings are given as environment variables, which other operators ignore.
    """

    def __init__(self, plane, command, namespace=None, *, port=None, elect=False, balance=None, concurrency=None,
                 threads=2):
        self.plane, self.command, self.account = plane, command, f"operator-{next(serial_numbers)}"
        self.admin_port, self.was_stopped = free_port(), False
        files = plane.folder / self.account
        kubeconfig, self.stdout, self.stderr = map(files.with_suffix, (".json", ".out", ".err"))
        kubeconfig.write_text(json.dumps({
            "apiVersion": "v1", "kind": "Config", "current-context": "local",
            "clusters": [{"name": "local", "cluster": {
                "server": f"https://127.0.0.1:{port or plane.port}", "certificate-authority": str(plane.certificate)}}],
            "users": [{"name": "local", "user": {"token": plane.token(self.account)}}],
            "contexts": [{"name": "local", "context": {
                "cluster": "local", "user": "local", "namespace": namespace or "default"}}]}))
        settings = {"KUBECONFIG": kubeconfig, "TOKIO_WORKER_THREADS": threads, "NO_COLOR": 1,
                    "LAPSTRAKE_ADMIN_ADDRESS": f"127.0.0.1:{self.admin_port}", "LAPSTRAKE_NAMESPACE": namespace,
                    "LAPSTRAKE_LEADER_ELECT": elect, "LAPSTRAKE_LEASE_NAME": balance or self.account,
                    "LAPSTRAKE_BALANCE": balance is not None, "LAPSTRAKE_CONCURRENCY": concurrency}
        self.environment = {name: str(value) for name, value in settings.items() if value is not None}

    def __enter__(self):
        with open(self.stdout, "w") as stdout, open(self.stderr, "w") as stderr:
            self.process = subprocess.Popen(self.command, stdout=stdout, stderr=stderr, env=self.environment)
        return self

    def __exit__(self, error, *_):
        status = None if self.was_stopped else self.process.poll()
        self.process.kill()
        self.process.wait()
        if error or status is not None:
            last_lines = self.log().splitlines()[-10:]
            print(f"The log of {' '.join(self.command)} ends:", *last_lines, sep="\n", file=sys.stderr)
        if not error and status is not None:
            raise RuntimeError(f"the operator exited with {status}")

    def output(self):
        return self.stdout.read_text()

    def last_output_time(self):
        return self.stdout.stat().st_mtime

    def stop(self, gracefully):
        """Sends SIGTERM or SIGKILL, and does not wait for the process to end."""
        self.was_stopped = True
        self.process.send_signal(signal.SIGTERM if gracefully else signal.SIGKILL)

    def log(self):
        return self.stderr.read_text(errors="replace")

    def requests(self, since=0):
        """Returns the operator's requests that began at the time `since` or later, and have been answered."""
        if self.process.poll() is not None:
            raise RuntimeError(f"the operator exited with {self.process.returncode}")
        return [request for request in self.plane.audit.requests(self.account) if request.began >= since]

    def writes(self, resource, since=0):
        """Returns the operator's successful writes to `resource`."""
        return [r for r in self.requests(since) if r.resource == resource and r.is_write and r.succeeded]

    def written(self, resource, since=0):
        """Returns how many different objects of `resource` the operator has written."""
        return len({(write.namespace, write.name) for write in self.writes(resource, since)})

    def longest_lease_gap(self):
        """Returns the longest time for which the operator has left its Lease unrenewed, up to now."""
        now = time.time()
        renewals = sorted(write.ended for write in self.writes("leases"))
        if not renewals:
            return Unmeasured("never held")
        return max(later - earlier for earlier, later in pairwise([*renewals, now]))

    def leases_lost(self):
        return self.log().count("the Lease was not renewed in time")

    def get(self, path, timeout=5):
        """Returns the status and the body of the admin server's answer. With no answer, the status is None."""
        connection = http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=timeout)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except OSError:
            return None, ""
        finally:
            connection.close()

    def is_ready(self):
        return self.get("/readyz")[0] == 200

    def slots_served(self):
        gauge = re.search(r"^lapstrake_slots_served{.*} (\d+)$", self.get("/metrics")[1], re.M)
        return int(gauge[1]) if gauge else 0

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mebibytes(self):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024
