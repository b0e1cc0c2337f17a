"""The gateway service. Until its first caller comes, it holds the port and has loaded nothing else."""

import os
import select
import socket
import sys
from urllib.parse import urlsplit

address = urlsplit(f"//{os.environ['DSEC_HTTP_LISTEN']}")
family = socket.AF_INET6 if ":" in str(address.hostname) else socket.AF_INET
try:  # replicas share the port, and the kernel spreads callers over them
    listener = socket.create_server((address.hostname, address.port), family=family, backlog=4096, reuse_port=True)
except OSError as error:
    sys.exit(f"cannot listen on {address.netloc}: {error}")
if ready := os.environ.pop("DSEC_READY_FD", None):
    with open(int(ready), "wb") as pipe:
        pipe.write(b"1")
select.select([listener], [], [])

from dsec_gateway.server import run  # noqa: E402

run(listener)
