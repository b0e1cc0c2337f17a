"""The lock file matches pyproject.toml, and an installation that cannot work says so."""

import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsec_cluster import ClusterError, doctor

ROOT = Path(__file__).parents[1]


def test_every_dependency_is_locked_to_a_version_that_it_allows():
    lines = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if not line.startswith("#")]
    pins = {pin.name: str(pin.specifier).removeprefix("==") for pin in map(Requirement, lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            pinned = pins.get(canonicalize_name(wanted.name))
            assert pinned and pinned in wanted.specifier, f"{wanted} is not locked: run `make lock`"


def test_a_python_built_without_pidfds_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open")
    with pytest.raises(ClusterError, match="system's python3"):
        doctor.require(node=False, server=True)
