"""A sandbox's changes, cut down to what a person can read."""

from typing import Literal

from dsec_schemas.wire import Message, Model


class FileChange(Model):
    kind: Literal["added", "modified", "deleted"]
    path: str
    """A directory's ends in a slash."""
    hunks: str = ""
    """As in a unified diff."""
    note: str = ""
    """What the hunks leave out."""


class Preview(Message):
    """The answer to a sandbox's `peek`, which neither resumes it, nor counts as activity, nor is a step."""

    files: list[FileChange] = []
    more: int = 0
    """How many changes were left out."""
