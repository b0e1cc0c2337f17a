"""Every subject is `dsec.<project>...`, where the project is given by its `scope`.

NATS does not tell a subscriber who published, so the server limits each credential to its subjects (see
`rights`), and a service trusts the subject, never the payload. Pass "*" for a part to subscribe to all of it.
"""

DEFAULT_PROJECT = "default"
SYSTEM = "_system"
"""The project of what belongs to the platform. No user's project can have this name."""

NO_NODE = "_"
_RUN = "--run"

PROJECT_EVENTS = f"dsec.{SYSTEM}.projects.event"


def scope(project: str, role: str) -> str:
    """What stands for the project in the subjects of a token with this role.

    A project's run tokens have a scope of their own. Services keep scopes apart as they do projects, so
    nothing that a builder did is in a runner's reach. Only quotas, nodes and images go by `owner`.
    """
    return project + _RUN if role == "run" else project


def owner(scope: str) -> str:
    """The project that a scope belongs to."""
    return scope.removesuffix(_RUN)


def held(service: str) -> str:
    """Asks "lifecycle" or "imagefs" what every project holds."""
    return f"dsec.{SYSTEM}.held.{service}"


def create(project: str, receipt: str = "") -> str:
    """Durable create requests. Once one with a `receipt` is stored, the server says so on `inbox(project, receipt)`."""
    return f"dsec.{project}.create.{receipt}" if receipt else f"dsec.{project}.create"


def projects(project: str, token_id: str, verb: str) -> str:
    """Requests about projects and tokens. Only that token may publish here, so the subject proves who asks."""
    return f"dsec.{project}.projects.{token_id}.{verb}"


def lifecycle(project: str, verb: str) -> str:
    return f"dsec.{project}.lifecycle.{verb}"


def shard(project: str, number: int, verb: str) -> str:
    """Like `lifecycle`, but straight to the replica that owns a shard."""
    return lifecycle(project, f"{number}.{verb}")


def admit(project: str, shard: int) -> str:
    """Where one lifecycle replica hands a stored create request to the one that owns its shard."""
    return f"dsec.{project}.admit.{shard}"


def peer(project: str, replica: str, verb: str) -> str:
    """Requests between lifecycle's replicas."""
    return f"dsec.{project}.peer.{replica}.{verb}"


PRESENCE = f"dsec.{SYSTEM}.presence"
"""Where lifecycle's replicas say which shards they have."""


def checkpoint(project: str, shard: int | str, name: str) -> str:
    """A checkpoint's parts."""
    return f"dsec.{project}.checkpoint.{shard}.{name}"


def checkpoint_index(shard: int | str) -> str:
    return f"dsec.{SYSTEM}.checkpoints.{shard}"


def images(project: str, verb: str) -> str:
    return f"dsec.{project}.images.{verb}"


def sandbox(project: str, sandbox_id: str, verb: str) -> str:
    """Operations on one sandbox. Only the keeper that holds it subscribes."""
    return f"dsec.{project}.sandbox.{sandbox_id}.{verb}"


def rollouts(project: str, verb: str) -> str:
    return f"dsec.{project}.rollouts.{verb}"


def hosted(project: str, kind: str, name: str) -> str:
    """Where the rollouts service stores a rollout ("open" or "done") or a job's "trainer"."""
    return f"dsec.{project}.hosted.{kind}.{name}"


def inbox(project: str, token_id: str = "") -> str:
    """The prefix of reply subjects. Each token has its own part, where no other may listen."""
    return f"dsec.{project}.inbox.{token_id}" if token_id else f"dsec.{project}.inbox"


def event(project: str, shard: int | str, writer: str, node: str, kind: str) -> str:
    """The event log. `writer` is "lifecycle" or "node"."""
    return f"dsec.{project}.event.{shard}.{writer}.{node}.{kind}"


def trajectory(project: str, sandbox_id: str, kind: str) -> str:
    """`kind` is "step" or "blob"."""
    return f"dsec.{project}.trajectory.{sandbox_id}.{kind}"


def place(project: str) -> str:
    return f"dsec.{project}.placement.place"


def heartbeat(node: str) -> str:
    return f"dsec.{SYSTEM}.heartbeat.{node}"


def cache_reads(node: str) -> str:
    return f"dsec.{SYSTEM}.cache.{node}"


CATALOG_CHANGED = f"dsec.{SYSTEM}.imagefs.changed"
"""An event of the catalog of images has been stored."""

ROLL_CALL = f"dsec.{SYSTEM}.rollcall"
"""Asks every node for a heartbeat now."""


def leader(service: str) -> str:
    """Names the replica of a service that does its work."""
    return f"dsec.{SYSTEM}.leader.{service}"


def replica(name: str) -> str:
    """Asks whether that replica is alive."""
    return f"dsec.{SYSTEM}.replica.{name}"


def node_images(node: str, verb: str) -> str:
    """Requests to one node's imagefs."""
    return f"dsec.{SYSTEM}.imagefs.{node}.{verb}"


def nodes(node: str, verb: str) -> str:
    """Requests of the cluster's administrator: to one node's agent, or to placement if `node` is `NO_NODE`."""
    return f"dsec.{DEFAULT_PROJECT}.nodes.{node}.{verb}"


RELOCATE = f"dsec.{SYSTEM}.placement.relocate"
"""Asks placement where a sandbox of a drained node should go."""


def agent(node: str, verb: str) -> str:
    return f"dsec.{SYSTEM}.agent.{node}.{verb}"


def keeper(node: str, keeper_id: int | str, verb: str) -> str:
    return f"dsec.{SYSTEM}.keeper.{node}.{keeper_id}.{verb}"


def project_of(subject: str) -> str:
    return subject.split(".", 2)[1]


def may_reply(subject: str, reply: str) -> bool:
    """A service publishes with its own rights, so it answers only to an inbox of the subject's own scope."""
    return reply.startswith(f"{inbox(project_of(subject))}.")
