"""The gateway service. Until its first caller comes, it holds the port and has loaded nothing else."""

import os
import select

from dsec_gateway.address import listen

listener = listen()
if ready := os.environ.pop("DSEC_READY_FD", None):
    with open(int(ready), "wb") as pipe:
        pipe.write(b"1")
select.select([listener], [], [])

from dsec_gateway.server import run  # noqa: E402

run(listener)
