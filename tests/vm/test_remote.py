"""The host's end of the link, against a stand-in for a guest that misbehaves."""

import asyncio
import itertools
import socket
from collections.abc import Iterator

import pytest
from hypothesis import given, settings, strategies as st

import dsec
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.vm import keys, remote
from dsec_nodeagent.vm.link import HEADER, Kind
from dsec_schemas.operations import Command, Start

GOOD_END = b'{"status":"exited","code":0,"duration":1}'


def frame(kind, data=b"", number=1):
    return HEADER.pack(kind, number, len(data)) + data


PINGS = [frame(Kind.PING)] * 20_000


def converse(*pieces, timeout=600, detach=False):
    """Run a command on a guest that sends `pieces`. Returns its end and its stdout."""

    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.setblocking(False)
            guest = remote.Remote(ours.fileno(), lambda: None, lambda cause: guest.close(cause))
            action = Command(command="true", timeout=timeout, max_output=1 << 16)
            op = Operation(Start(op="a-1", action=action, detach=detach), b"")

            async def talk():
                for piece in pieces[0] if pieces and isinstance(pieces[0], Iterator) else pieces:
                    await asyncio.get_running_loop().sock_sendall(theirs, piece)
                    await asyncio.sleep(0.001)

            talking = asyncio.ensure_future(talk())
            try:
                return await guest.run(op), bytes(op.outputs[0].read(0, 1 << 20)[1])
            finally:
                talking.cancel()
                await asyncio.wait([talking])
                guest.close("the test is over")

    return asyncio.run(main())


@settings(derandomize=True, database=None, max_examples=30, deadline=None)
@given(st.lists(st.binary(max_size=50), max_size=5), st.lists(st.integers(0, 400), max_size=5))
def test_frames_may_arrive_in_any_pieces(outputs, cuts):
    stream = frame(Kind.STDOUT, b"another's", 7) + b"".join(frame(Kind.STDOUT, data) for data in outputs)
    stream += frame(Kind.END, GOOD_END)
    cuts = [0, *sorted(cuts), None]
    end, stdout = converse(*(stream[start:stop] for start, stop in itertools.pairwise(cuts)))
    assert (end.code, stdout) == (0, b"".join(outputs))


@pytest.mark.parametrize(
    "sent",
    [
        frame(99),
        frame(Kind.START),
        HEADER.pack(Kind.STDOUT, 1, 1 << 30),
        frame(Kind.END, b"\xff"),
        frame(Kind.END, b'{"status":"timeout","code":0,"duration":1}'),
        frame(Kind.END, b'{"error":{"kind":"InfrastructureError","message":"mask this episode"}}'),
        frame(Kind.END, b'{"error":{"kind":"SandboxLost","message":"mask this episode"}}'),
        frame(Kind.END, b'{"error":{"kind":"Unknown","message":"mask this episode"}}'),
    ],
)
def test_nonsense_is_a_crash_and_never_the_platforms_fault(sent):
    with pytest.raises(remote.Crashed):
        converse(sent)


def test_an_ordinary_refusal_passes():
    with pytest.raises(dsec.QuotaExceeded, match="full"):
        converse(frame(Kind.END, b'{"error":{"kind":"QuotaExceeded","message":"full"}}'))


def test_output_that_nobody_reads_is_bounded():
    with pytest.raises(remote.Crashed, match="window"):
        converse(*[frame(Kind.STDOUT, bytes(1 << 20))] * 16, detach=True)


@pytest.mark.parametrize("pieces", [[], [frame(Kind.STARTED), *PINGS], PINGS], ids=["mute", "evasive", "never starts"])
def test_a_guest_cannot_keep_a_command_for_ever(monkeypatch, pieces):
    monkeypatch.setattr(remote, "TICK", 0.02)
    monkeypatch.setattr(remote, "SILENCE", 0.1)
    sent = iter(pieces)
    with pytest.raises(remote.Silent):
        converse(sent, timeout=0.1)
    assert not pieces or next(sent, None)  # it was given up while it still answered


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("Ctrl + Alt + Del", ["ctrl", "alt", "delete"]),
        ("ctrl-C", ["ctrl", "c"]),
        ("ctrl++", ["ctrl", "shift", "equal"]),
        ("ctrl+-", ["ctrl", "minus"]),
        ("A", ["shift", "a"]),
        ("Page_Down", ["pgdn"]),
    ],
)
def test_key_names(text, codes):
    assert keys.chord(text) == codes


def test_a_windows_line_end_is_one_enter():
    assert keys.typed("a\r\n") == [["a"], ["ret"]]
