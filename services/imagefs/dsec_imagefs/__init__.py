"""Images and layers: the catalog, conversion from tar, and lazy mounts on each node.

A create asks `resolver` for its layers, and the node agent asks `mounts` for them. The kernel then reads
each layer's file from `fuse`, a process of its own, which asks `fetcher` for what the `cache` lacks.
"""
