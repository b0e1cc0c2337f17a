"""A program that prints what differs between two stacks of layers: as a list, as an OCI layer tar, or as a
grader's layer.

A writable layer is no portable diff by itself, for overlayfs marks a renamed directory instead of copying it.
So this mounts both stacks read-only and compares them, looking only where the layers that they do not share
have something. It runs as the host's root on files that a sandbox made, so the sandbox must stand still, and
it opens each name from its parent's descriptor without following links.
"""

PLATFORM = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
"""What every sandbox gets anew."""

REFUSED = 3
"""Its verdict when the files cannot be taken as they are."""


class Refused(Exception):
    pass
