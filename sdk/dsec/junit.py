"""Reading a JUnit XML report."""

from collections import deque
from collections.abc import Sequence
from typing import Literal
from xml.parsers import expat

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
    module, classes = classname.split("."), deque([name])
    while len(module) > 1 and module[-1][:1].isupper():
        classes.appendleft(module.pop())
    is_python = "test" in module[-1] and all(part.replace("-", "_").isidentifier() for part in module)
    return "::".join([f"{'/'.join(module)}.py", *classes]) if is_python else ".".join(filter(None, (classname, name)))


def _cases(report: bytes) -> list[tuple[str, str, set[str]]]:
    """Each test's class, its name, and the tags directly inside it."""

    def start(tag: str, attributes: dict[str, str]) -> None:
        if inside[-1] is not None:
            inside[-1].add(tag)
        tags: set[str] = set()
        inside.append(tags if tag == "testcase" else None)
        if tag == "testcase":
            cases.append((attributes.get("classname", ""), attributes.get("name", ""), tags))

    def doctype(_name: object, _system: object, _public: object, declares: bool) -> None:
        if declares:  # an entity or a default value is written once, and can stand in every test
            raise ValueError("a report declares nothing")

    cases: list[tuple[str, str, set[str]]] = []
    inside: list[set[str] | None] = [None]
    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = doctype, start
    parser.EndElementHandler = lambda _: inside.pop()
    try:
        parser.Parse(report, True)
    except (expat.ExpatError, ValueError, LookupError):
        return []
    return cases


def outcomes(report: bytes, require: Sequence[str]) -> dict[str, Outcome]:
    """A report that cannot be read holds no tests. A test that is in it twice passes only if both did."""
    wanted: dict[str, list[str]] = {}
    for test_id in require:
        wanted.setdefault(_dotted(test_id), []).append(test_id)
    found: dict[str, Outcome] = {}
    for classname, name, tags in _cases(report):
        outcome: Outcome = next((mark for tag, mark in _MARKS.items() if tag in tags), "passed")
        for test_id in wanted.get(".".join(filter(None, (classname, name))), [_test_id(classname, name)]):
            if found.get(test_id, "passed") == "passed":
                found[test_id] = outcome
    return {**dict.fromkeys(require, "missing"), **found}
