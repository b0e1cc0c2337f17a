"""Arguments: the node's directory, the mount point, the cache, and the descriptor of the listening socket."""

import asyncio
import logging
import socket
import sys
from pathlib import Path

import pyfuse3
import pyfuse3.asyncio
import uvloop

from dsec_common import layer_health
from dsec_imagefs.fuse.files import LayerFiles
from dsec_imagefs.fuse.link import Link

_READERS = 256
"""Reads in progress. The number is fixed because pyfuse3 on asyncio never frees a task that has ended."""


async def main(node_dir: Path, mount_point: Path, cache_dir: Path, listener: socket.socket) -> None:
    link = Link(node_dir)
    # The kernel reads a layer in the name of whichever sandbox needs the page, hence allow_other.
    options = {"ro", "allow_other", "default_permissions", "fsname=dsec-layers"}
    pyfuse3.init(LayerFiles(link, node_dir, cache_dir), str(mount_point), options)
    layer_health.mark_alive(node_dir)
    async with await asyncio.start_unix_server(link.serve, sock=listener, limit=2**20):
        await pyfuse3.main(_READERS, _READERS)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    pyfuse3.asyncio.enable()
    node, point, cached = map(Path, sys.argv[1:4])
    uvloop.run(main(node, point, cached, socket.socket(fileno=int(sys.argv[4]))))
