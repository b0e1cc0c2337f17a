"""Writing down what a keeper knows of a sandbox, and taking it up in another keeper."""

import time

from dsec_nodeagent.keeper.lifetime import Lifetime
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.output import Output
from dsec_nodeagent.keeper.sandbox import ENTRYPOINT, Sandbox
from dsec_nodeagent.moving.contents import Held, Memory, Stream
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.operations import Exit, Start
from dsec_schemas.trajectories import MAX_DATA
from dsec_schemas.wire import Problem


def write_down(sandbox: Sandbox, lost_shells: list[str]) -> Memory:
    recorder, ledger, since, lifetime = sandbox.recorder, sandbox.ledger, sandbox.pausing.since, sandbox.lifetime
    return Memory(
        claim=sandbox.claim,
        claimant=sandbox.claimant,
        used=sandbox.used,
        idle_for=sandbox.idle_for,
        paused_for=None if since is None else time.monotonic() - since,
        lifetime=(lifetime.seconds, lifetime.pauses, lifetime.left(sandbox.pausing)) if lifetime else None,
        operations=[_held(op) for op in ledger.held.values()],
        forgotten=list(ledger.forgotten),
        floors=ledger.floors,
        steps=recorder.claim(0) if recorder else None,
        logged=recorder.logged if recorder else 0,
        violations=sandbox.violations.seen,
        lost_shells=sandbox.lost_shells.union(lost_shells),
    )


def _held(op: Operation) -> Held:
    return Held(
        id=op.id,
        action=op.action,
        age=time.monotonic() - op.received,
        spawned=op.spawned,
        pid=op.pid,
        outputs=[_stream(output) for output in op.outputs],
        given=b"".join(op.given.blocks) if op.given.whole else None,
        input_ended=op.input.ended,
        last=op.last,
        exit=op.end if isinstance(op.end, Exit) else None,
        problem=Problem.of(op.end) if isinstance(op.end, Error) else None,
    )


def _stream(output: Output) -> Stream:
    head = output.kept()[0]
    tail = output.read(len(head), output.total)[1]
    return Stream(head=head, tail=bytes(tail), total=output.total, unread=output.unread)


async def take_up(sandbox: Sandbox, memory: Memory, *, processes: bool) -> None:
    """Operations that were under way go on if their `processes` came along. Else they fail, but for the entry point."""
    now = time.monotonic()
    sandbox.claim, sandbox.claimant, sandbox.used = memory.claim, memory.claimant, memory.used
    sandbox.ledger.forgotten, sandbox.ledger.floors = dict.fromkeys(memory.forgotten), memory.floors
    sandbox.violations.seen, sandbox.lost_shells = memory.violations, memory.lost_shells
    sandbox.active = now - memory.idle_for
    if memory.lifetime:
        seconds, pauses, left = memory.lifetime
        sandbox.lifetime = Lifetime(seconds, pauses, now + left - seconds)
    if sandbox.recorder and memory.steps:
        sandbox.recorder.go_on(memory.steps, memory.logged)
    dropped = InfrastructureError("this was cut off when its sandbox moved to another node, without its processes")
    for held in memory.operations:
        end = held.exit or (held.problem and held.problem.exception())
        if held.id == ENTRYPOINT and not (end or processes):
            await sandbox.start_entrypoint()
            continue
        op = sandbox.ledger.held[held.id] = _operation(held)
        if end:
            op.ran = True
            op.finish(end)
        else:
            sandbox.carry(op, None if processes or op.action.kind == "record" else dropped)


def _operation(held: Held) -> Operation:
    op = Operation(Start(op=held.id, action=held.action, more_input=True, detach=held.spawned), b"")
    op.started, op.pid, op.received = True, held.pid, time.monotonic() - held.age
    op.last, op.input.ended = held.last, held.input_ended
    op.given.append(bytes(MAX_DATA + 1) if held.given is None else held.given)
    for output, stream in zip(op.outputs, held.outputs, strict=True):
        output.restore(stream.head, stream.tail, stream.total, stream.unread)
    return op
