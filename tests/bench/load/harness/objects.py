"""Creates and edits Sites and Widgets."""
from itertools import count

import drive

from .waiting import each, time_until

GROUP_VERSION = "bench.example.com/v1"
WIDGET_CRD = {"metadata": {"name": "widgets.bench.example.com"}, "spec": {
    "group": "bench.example.com", "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
    "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": drive.schema(
        spec=drive.schema(value="string", children="integer", secret="string", blockSeconds="integer"))}}]}}
stamps = count()


def path(resource, namespace, name=""):
    root = f"/apis/{GROUP_VERSION}" if resource in ("sites", "widgets") else "/api/v1"
    return f"{root}/namespaces/{namespace}/{resource}/{name}".rstrip("/")


def names(prefix, number):
    return [f"{prefix}-{index}" for index in range(number)]


def create(api, kind, namespace, names, spec):
    each(lambda name: api("POST", path(f"{kind.lower()}s", namespace), {
        "apiVersion": GROUP_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}), names)


def create_sites(api, namespace, names):
    create(api, "Site", namespace, names, {"html": "first", "replicas": 1})


def create_widgets(api, namespace, names, **spec):
    create(api, "Widget", namespace, names, {"value": "first", **spec})


def is_converged(api, namespace, name):
    """Tells whether a Site's status, which its operator writes last, is that of its latest spec."""
    site = api("GET", path("sites", namespace, name))
    return site.get("status", {}).get("observedGeneration") == site["metadata"]["generation"]


def edit_site(api, namespace, name):
    html = f"edit {next(stamps)}"
    api("PATCH", path("sites", namespace, name), {"spec": {"html": html}})
    return html


def time_site_edit(api, namespace, name, cap, pause=0.02):
    """Edits a Site, and returns how long it takes until its ConfigMap and its status show the edit."""
    html = edit_site(api, namespace, name)
    return time_until(lambda: is_converged(api, namespace, name)
                      and api("GET", path("configmaps", namespace, name))["data"]["index.html"] == html, cap, pause)


def time_widget_edit(api, namespace, name, cap):
    """Edits a Widget, and returns how long it takes until its ConfigMap shows the edit."""
    value = f"edit {next(stamps)}"
    api("PATCH", path("widgets", namespace, name), {"spec": {"value": value}})
    return time_until(lambda: api("GET", path("configmaps", namespace, name))["data"]["value"] == value, cap, 0.05)
