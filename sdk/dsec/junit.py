"""Reading a JUnit XML report."""

from collections.abc import Sequence
from typing import Literal
from xml.etree import ElementTree

Outcome = Literal["passed", "failed", "error", "skipped", "missing"]
_MARKS: dict[str, Outcome] = {"error": "error", "failure": "failed", "skipped": "skipped"}


def _dotted(test_id: str) -> str:
    """A pytest id as its report spells it."""
    path, bracket, parameters = test_id.partition("[")
    file, separator, rest = path.partition("::")
    file = file.removeprefix("./").removesuffix(".py").replace("/", ".") if separator else file
    return ".".join([file, *rest.split("::")] if separator else [file]) + bracket + parameters


def _test_id(classname: str, name: str) -> str:
    """The reverse. A report does not say where the module ends; by convention a class has a capital."""
    module, classes = classname.split("."), [name]
    while len(module) > 1 and module[-1][:1].isupper():
        classes.insert(0, module.pop())
    is_python = "test" in module[-1] and all(part.replace("-", "_").isidentifier() for part in module)
    return "::".join([f"{'/'.join(module)}.py", *classes]) if is_python else ".".join(filter(None, (classname, name)))


def outcomes(report: bytes, require: Sequence[str]) -> dict[str, Outcome]:
    """A report that cannot be read holds no tests. A test that is in it twice passes only if both did."""
    wanted: dict[str, list[str]] = {}
    for test_id in require:
        wanted.setdefault(_dotted(test_id), []).append(test_id)
    found: dict[str, Outcome] = {}
    try:
        cases = list(ElementTree.fromstring(report).iter("testcase"))
    except (ElementTree.ParseError, ValueError, LookupError):
        cases = []
    for case in cases:
        classname, name = case.get("classname", ""), case.get("name", "")
        outcome: Outcome = next((mark for tag, mark in _MARKS.items() if case.find(tag) is not None), "passed")
        for test_id in wanted.get(".".join(filter(None, (classname, name))), [_test_id(classname, name)]):
            if found.get(test_id, "passed") == "passed":
                found[test_id] = outcome
    return {**dict.fromkeys(require, "missing"), **found}
