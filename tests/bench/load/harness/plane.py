"""A throw-away control plane, with a client and the audit log of what operators ask of it."""
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import drive

from .objects import WIDGET_CRD, path
from .waiting import wait_for

CLUSTER = Path(drive.__file__).with_name("cluster")
# The namespace of the operators' service accounts, and their group. Unlike the administrator, a service account is
# subject to API Priority and Fairness.
ACCOUNTS = "kube-public"
OPERATORS = f"system:serviceaccounts:{ACCOUNTS}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Api(drive.Api):
    """The administrator's client. It reconnects after a pause, because the server closes idle connections."""

    def open(self, method, path, body=None):
        if time.monotonic() - getattr(self.local, "used", 0) > 30:
            vars(self.local).pop("connection", None)
        self.local.used = time.monotonic()
        return super().open(method, path, body)

    def attempt(self, method, path, body, unless):
        """Sends a request and returns the answer, or None if the server refuses with a status in `unless`."""
        try:
            return self(method, path, body)
        except RuntimeError as error:
            if any(str(error).startswith(f"{method} {path}: {status} ") for status in unless):
                return None
            raise


@dataclass(slots=True)
class Request:
    """One request in the audit log. Its times are those of time.time(), and a watch ends when its answer begins."""
    verb: str
    resource: str
    namespace: str
    name: str
    code: int
    began: float
    ended: float
    is_later_page: bool

    @classmethod
    def of(cls, event):
        target = event.get("objectRef", {})
        resource = "/".join(filter(None, [target.get("resource"), target.get("subresource")]))
        began, ended = (datetime.fromisoformat(event[key]).timestamp()
                        for key in ("requestReceivedTimestamp", "stageTimestamp"))
        is_later_page = event["verb"] == "list" and "continue" in parse_qs(urlsplit(event["requestURI"]).query)
        return cls(event["verb"], resource, target.get("namespace", ""), target.get("name", ""),
                   event.get("responseStatus", {}).get("code", 0), began, ended, is_later_page)

    @property
    def is_write(self):
        return self.verb in ("create", "update", "patch", "delete")

    @property
    def succeeded(self):
        return 200 <= self.code < 300


class AuditLog:
    """Follows the audit logs of a control plane's servers, and sorts their requests by service account."""

    def __init__(self, folder):
        self.folder, self.offsets, self.by_account, self.lock = folder, {}, {}, threading.Lock()

    def requests(self, account):
        with self.lock:
            for file in self.folder.glob("audit*.log"):
                with open(file, "rb") as log:
                    log.seek(self.offsets.get(file, 0))
                    whole_lines, newline, _ = log.read().rpartition(b"\n")
                self.offsets[file] = self.offsets.get(file, 0) + len(whole_lines + newline)
                for event in map(json.loads, whole_lines.splitlines()):
                    if event["verb"] != "watch" or event["stage"] == "ResponseStarted":
                        sender = event["user"]["username"].rpartition(":")[2]
                        self.by_account.setdefault(sender, []).append(Request.of(event))
            return list(self.by_account.get(account, []))


class Plane:
    """Runs etcd and kube-apiserver, with the Site and Widget kinds, for the length of a `with` block."""

    def __init__(self, *api_flags):
        self.api_flags = api_flags

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="load-")))
            (folder / "policy.json").write_text(json.dumps({
                "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
                "rules": [{"level": "Metadata", "userGroups": [OPERATORS]}]}))
            flags = (f"--audit-policy-file={folder}/policy.json", f"--audit-log-path={folder}/audit.log",
                     "--audit-log-maxsize=10000", *self.api_flags)
            stack.callback(subprocess.run, [CLUSTER, "down", folder])
            subprocess.run([CLUSTER, "up", folder], stdout=subprocess.DEVNULL, check=True,
                           env={**os.environ, "CONTROLLERS": "", "API_FLAGS": " ".join(flags)})
            self.api, self.audit = Api(folder / "kubeconfig"), AuditLog(folder)
            self.port = int(self.api.host.rpartition(":")[2])
            self.certificate, self.key = folder / "certs/apiserver.crt", folder / "certs/apiserver.key"
            self.prepare()
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def prepare(self):
        rbac = "rbac.authorization.k8s.io"
        self.api("POST", f"/apis/{rbac}/v1/clusterrolebindings", {
            "metadata": {"name": "operators"}, "subjects": [{"kind": "Group", "name": OPERATORS}],
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"}})
        for crd in drive.CRD, WIDGET_CRD:
            self.api.install(crd)
        # The first list of a kind waits until the server's cache of that kind has started.
        for resource in "sites", "widgets":
            self.api("GET", path(resource, "default"))

    def namespace(self, name, labels=None):
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels or {}}})
        return name

    def token(self, account):
        """Creates a service account in the group OPERATORS, and returns a token for it."""
        accounts = path("serviceaccounts", ACCOUNTS)
        self.api("POST", accounts, {"metadata": {"name": account}})
        return self.api("POST", f"{accounts}/{account}/token", {"spec": {}})["status"]["token"]

    def server_command(self):
        pid = (self.folder / "apiserver.pid").read_text().strip()
        return Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0").split("\0")

    @property
    def etcd_port(self):
        command = self.server_command()
        return urlsplit(command[command.index("--etcd-servers") + 1]).port

    @contextmanager
    def second_server(self, etcd_port):
        """Runs another API server, which reaches this plane's etcd at `etcd_port`. Gives its port."""
        command, port = self.server_command(), free_port()
        command[command.index("--etcd-servers") + 1] = f"http://127.0.0.1:{etcd_port}"
        command += [f"--secure-port={port}", f"--audit-log-path={self.folder}/audit-second.log"]
        client = Api(self.folder / "kubeconfig")
        client.host = f"127.0.0.1:{port}"

        def is_ready():
            try:
                return client.open("GET", "/readyz").read() and client("GET", path("sites", "default"))
            except (OSError, RuntimeError):
                client.local.connection.close()
                return False

        with open(self.folder / "second.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                wait_for("the second API server", is_ready, pause=0.2)
                yield port
            finally:
                server.kill()
