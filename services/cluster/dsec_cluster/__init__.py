"""A local cluster: nats-server and the services, under one supervisor.

`control` prepares a home and starts `supervisor`, which runs until it is told to stop and then calls
`teardown`. If the supervisor is killed, the next `up` or `down` calls `teardown` in its place.
"""


class ClusterError(Exception):
    """The cluster cannot start or stop. The message is for the user."""
