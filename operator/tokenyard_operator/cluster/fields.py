"""Numbers, times and quantities, as Kubernetes objects write them."""

from collections.abc import Mapping
from datetime import datetime

from kubernetes.utils import parse_quantity

from tokenyard_core.kube.resources import Object


def number_in(marks: Mapping[str, str], key: str) -> int | None:
    text = marks.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 19 else None


def unix_time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def requests_of(pod_spec: Object) -> dict[str, float]:
    total: dict[str, float] = {}
    for container in pod_spec["containers"]:
        asked = container.get("resources", {})
        for name, amount in amounts_of(asked.get("limits", {}) | asked.get("requests", {})).items():
            total[name] = total.get(name, 0) + amount
    return total


def amounts_of(quantities: Object) -> dict[str, float]:
    return {
        name: float(parse_quantity(quantity))  # type: ignore[no-untyped-call]
        for name, quantity in quantities.items()
    }
