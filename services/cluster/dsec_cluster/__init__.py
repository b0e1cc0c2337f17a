"""One host's part of a cluster, under one supervisor: servers of the bus, control services, nodes, or all three.

`control` prepares a home and starts `supervisor`, which runs until it is told to stop and then calls
`teardown`. If the supervisor is killed, the next `up` or `down` calls `teardown` in its place.
"""


class ClusterError(Exception):
    """The cluster cannot start or stop. The message is for the user."""
