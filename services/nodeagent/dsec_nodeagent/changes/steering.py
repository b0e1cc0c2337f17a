"""Which changes could steer a test runner, rather than mend the code under test."""

import fnmatch
import json
import os
import re
import stat
import sys
import tomllib
from collections.abc import Collection

from dsec_nodeagent.changes.compare import OPEN, Change, lstat

RUNNERS = {"pytest", "_pytest", "pluggy", "iniconfig", "py", "unittest", "nose", "nose2", "xdist", "coverage"}
RUNNERS_NEED = {"packaging", "pygments", "exceptiongroup", "tomli", "colorama", "attr", "attrs", "typing_extensions"}
SHARED_CONFIG = ("pyproject.toml", "setup.cfg", "tox.ini", "package.json")
"""These hold more than the runner's settings, so only a change to those counts."""

_REASONS = {
    "the test runner loads it": "conftest conftest.* pytest_*.py",
    "Python runs it at start-up": "sitecustomize sitecustomize.* usercustomize usercustomize.* *.pth pyvenv.cfg",
    "it is the test runner's configuration": "pytest.ini .pytest.ini pytest.toml .pytest.toml unittest.cfg "
    "jest.config.* vitest.config.* .mocharc.* .rspec phpunit.xml*",
    "it can register a plugin": "entry_points.txt",
    "compiled Python can differ from its source": "__pycache__ *.pyc .pytest_cache",
}
_PATTERNS = {reason: re.compile("|".join(map(fnmatch.translate, globs.split()))) for reason, globs in _REASONS.items()}
_MAX_CONFIG = 1 << 20
RESIDUE = ("__pycache__", ".pytest_cache")
"""Any honest run of the tests leaves these, so they are dropped without being flagged."""


def _settings(parent: int | None, name: str) -> object:
    """The part of a shared file that a runner reads."""
    if parent is None or not (info := lstat(parent, name)):
        return {}
    if not stat.S_ISREG(info.st_mode) or info.st_size > _MAX_CONFIG:
        return object()
    with open(os.open(name, OPEN, dir_fd=parent), encoding="utf-8-sig", errors="replace") as file:
        text = file.read()
    try:
        if name == "pyproject.toml":
            return tomllib.loads(text).get("tool", {}).get("pytest", {})
        if name == "package.json":
            return {key: value for key, value in json.loads(text).items() if key in ("scripts", "jest", "mocha")}
    except (ValueError, AttributeError, RecursionError):
        return object()
    # Parsers of this format disagree in corners, so once a file speaks of the runner, all of it counts.
    return text if "pytest" in text or name == "tox.ini" else {}


def why(change: Change, import_roots: Collection[str]) -> str | None:
    """`import_roots` are on Python's path even if they hold an `__init__.py`."""
    name, directory = change.name, change.path.rpartition("/")[0] or "/"
    for reason, patterns in _PATTERNS.items():
        if patterns.match(name):
            return reason
    if name in SHARED_CONFIG and _settings(change.old_parent, name) != _settings(change.parent, name):
        return "it changes the test runner's configuration"
    module, _, suffix = name.partition(".")
    if suffix not in ("", "py") and not suffix.endswith("so"):
        return None
    if module in RUNNERS and directory.endswith(("/site-packages", "/dist-packages")):
        return "it is part of the test runner"
    in_package = change.old_parent is None or lstat(change.old_parent, "__init__.py")
    top_level = directory in import_roots or not in_package or not lstat(change.parent, "__init__.py")
    if change.letter == "A" and top_level and module in RUNNERS | RUNNERS_NEED | sys.stdlib_module_names:
        is_plain_file = change.info is not None and stat.S_ISREG(change.info.st_mode) and not suffix
        return None if is_plain_file else f"it would shadow the module {module}"
    return None
