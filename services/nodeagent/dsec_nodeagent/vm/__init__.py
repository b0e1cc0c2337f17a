"""The microVM and full VM backends.

`backend` makes a sandbox of a `machine`: QEMU, in a container that holds nothing else. A guest that runs an
image is a copy of a `template`, which was booted once from the `payload`. In it, `guest` runs the container
backend's own code, and `remote` carries each operation there and back over a `link`.
"""
