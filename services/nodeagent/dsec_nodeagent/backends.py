"""The backends that this node has."""

import importlib

from dsec_nodeagent.keeper.backend import Backend, Host
from dsec_schemas.sandboxes import Backend as Name

_CLASSES: dict[Name, str] = {
    "container": "dsec_nodeagent.keeper.containers:Containers",
    "fncall": "dsec_nodeagent.fncall.backend:Pools",
    "microvm": "dsec_nodeagent.vm.backend:MicroVms",
    "vm": "dsec_nodeagent.vm.backend:FullVms",
}
"""Imported on first use, so that a keeper pays only for those that it runs."""


def load(name: Name, host: Host) -> Backend:
    module, _, attribute = _CLASSES[name].partition(":")
    backend: Backend = getattr(importlib.import_module(module), attribute)(host)
    return backend
