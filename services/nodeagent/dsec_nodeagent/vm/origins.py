"""What a new VM can start from, besides an image. The files of each are closed when nothing refers to it."""

from dataclasses import dataclass

from dsec_nodeagent.vm.dump import Dump
from dsec_nodeagent.vm.hardware import DiskFile, Files, Shape
from dsec_nodeagent.vm.remote import Position


@dataclass(frozen=True, eq=False)
class Saved:
    """A VM at one moment, for its forks or its next node."""

    shape: Shape
    files: Files
    dump: Dump
    position: Position
    has_agent: bool
    has_baseline: bool = True
    has_console: bool = False
    moved: bool = False
    """The one VM that starts from this is the original, going on."""


@dataclass(frozen=True, eq=False)
class ForGrader:
    """A guest's second disk, with its baseline and the changes that a grader is to get."""

    disk: list[DiskFile]
