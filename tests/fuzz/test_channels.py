"""What a sandbox or an HTTP client sends: a guest's frames, packets, DNS questions, first bytes, calls."""

import asyncio
import contextlib
import json
import socket
import ssl
import struct
from types import SimpleNamespace

import pytest

from dsec_gateway.e2b import rpc
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.network import dns, packets, relay
from dsec_nodeagent.vm import link, remote
from dsec_nodeagent.vm.link import Kind
from dsec_rollouts import completions, port
from dsec_schemas import errors, rollouts, wire
from dsec_schemas.operations import Command, Start
from tests.fuzz.fuzzing import EDGES, fuzz, mutate, mutate_json, pieces

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

ENDS = [
    {"status": "exited", "code": 0, "duration": 1},
    {},
    *({"error": {"kind": kind, "message": "m"}} for kind in errors.BY_KIND),
]


def guest_frame(chance):
    kind = chance.choice([*(kind for kind in Kind if kind >= Kind.HELLO)] * 8 + [0, Kind.START, 255])
    data = chance.choice([b"", b"x", link.COUNT.pack(chance.choice(EDGES) % 2**32), b"y" * 3000])
    if kind == Kind.END:
        end = chance.choice(ENDS[:1] * 12 + ENDS)
        data = json.dumps(mutate_json(chance, end) if chance.random() < 0.5 else end, separators=(",", ":")).encode()
    return link.HEADER.pack(kind, chance.choice([1, 1, 1, 0, 2]), len(data)) + data


@fuzz(400)
def test_a_guest_can_neither_hang_its_keeper_nor_blame_the_platform(chance):
    async def converse():
        faults = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            guest = remote.Remote(ours.fileno(), lambda: None, lambda cause: guest.close(cause))
            start = Start(op="a-1", action=Command(command="true"), more_input=chance.random() < 0.5)
            op = Operation(start, b"input")
            waiting = asyncio.ensure_future(guest.run(op) if chance.random() < 0.7 else guest.ask(Kind.SYNC))
            for piece in pieces(chance, sent):
                await asyncio.sleep(0)
                theirs.sendall(piece)
            theirs.shutdown(socket.SHUT_WR)
            try:
                if end := await waiting:
                    assert 0 <= end.code <= 255 and wire.encode(end)
            except (remote.Crashed, errors.Error) as error:
                assert not isinstance(error, errors.InfrastructureError | errors.Superseded)
            finally:
                guest.close("the case is over")
                op.input.close()
        assert not faults

    sent = b"".join(guest_frame(chance) for _ in range(chance.randint(1, 8)))
    sent = mutate(chance, sent) if chance.random() < 0.3 else sent
    asyncio.run(converse())


def checksum(data):
    """RFC 1071's, which is 0 over data that holds its own."""
    total = sum(word for (word,) in struct.iter_unpack("!H", data + bytes(len(data) % 2)))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return total ^ 0xFFFF


def tcp_checksum(packet):
    return checksum(packet[12:20] + struct.pack("!HH", packets.TCP, len(packet) - 20) + packet[20:])


@fuzz(2000)
def test_every_answer_to_a_packet_is_well_formed(chance):
    packet = bytearray(b"\x45" + bytes(8) + bytes([chance.choice([1, 6, 6, 17])]) + chance.randbytes(50))
    packet = mutate(chance, packet)
    if not packets.is_plain(memoryview(packet)):
        return
    icmp, udp = packets.unreachable(packet, port=True), packets.datagram(packet, b"odd")
    answers = [icmp, udp]
    assert checksum(icmp[20:]) == 0
    if packet[9] == packets.TCP:
        answers.append(packets.reset(packet))
        assert tcp_checksum(answers[-1]) == 0
        turned = bytearray(packet[:36] + bytes(2) + packet[38:])
        turned[36:38] = tcp_checksum(bytes(turned)).to_bytes(2)
        packets.turn_around(memoryview(turned), chance.randrange(65536), chance.randrange(65536))
        assert tcp_checksum(bytes(turned)) == 0
    for answer in answers:
        assert checksum(answer[:20]) == 0 and int.from_bytes(answer[2:4]) == len(answer)
        assert answer[12:20] == packet[16:20] + packet[12:16]


@fuzz(3000)
def test_a_dns_question_is_one_plain_name_or_nothing(chance):
    labels = [b"a" * chance.choice([1, 3, 61, 63]) for _ in range(chance.randint(1, 5))]
    message = b"id\1\0\0\1" + bytes(6) + b"".join(bytes([len(label)]) + label for label in labels) + b"\0\0\1\0\1"
    if question := dns.Question.read(message := mutate(chance, message, [b"\xc0\x0c", b".", b"\0", b"B"])):
        spelled = b"".join(bytes([len(label)]) + label for label in question.name.encode("ascii").split(b".")) + b"\0"
        assert len(question.name) <= 253 and message[12:].lower().startswith(spelled)
        answer = question.answer(dns.FOUND, b"\1\2\3\4")
        assert answer[:2] == message[:2] and len(answer) == 12 + len(spelled) + 4 + 16


def hello():
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="example.test").do_handshake()
    return outgoing.read()


HELLO = hello()


@fuzz(600)
def test_first_bytes_name_only_hosts_that_they_hold(chance):
    greeting = chance.choice([HELLO, b"GET / HTTP/1.1\r\nHost: example.test:80\r\n\r\n"])
    assert relay.hosts_asked_for(greeting) == ["example.test"]
    greeting = mutate(chance, greeting, [b"\n", b"\r\nhost:", b" ", b"\xff"])
    for name in relay.hosts_asked_for(greeting) or ():
        assert name in greeting.decode("latin-1").lower()


@fuzz(300)
def test_a_stream_of_calls_gives_its_messages_or_is_refused(chance):
    async def read(data):
        (content := asyncio.StreamReader()).feed_data(data)
        content.feed_eof()
        call, found = rpc.Call(SimpleNamespace(content=content), None, None), []
        while message := await call.next_message(wire.Problem):
            found.append(message.model_dump())
        return found

    sent = [{"kind": "k", "message": "m" * chance.randrange(9)} for _ in range(chance.randrange(3))]
    data = b"".join(map(rpc.frame, sent))
    assert asyncio.run(read(data)) == sent
    try:
        asyncio.run(read(mutate(chance, data)))
    except rpc.Malformed as refusal:
        assert refusal.status in (400, 413)


@fuzz(500)
def test_a_workers_request_is_read_or_refused_however_it_is_cut(chance):
    def read(parts):
        incoming = port._Incoming(1)
        assert any(incoming.feed(part) for part in [*parts, b""])
        request = incoming.request
        return None if request.refusal else (request.method, request.path, request.query, request.body)

    body = chance.choice([b"Content-Length: 2\r\n\r\n{}", b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"])
    sent = mutate(chance, b"POST /v1/x?path=a HTTP/1.1\r\nHost: h\r\n" + body, [b"//[", b"%ff", b"9" * 30, b"\r\n"])
    assert read(pieces(chance, sent)) == read([sent])


@fuzz(1000)
def test_a_trainers_reply_is_refused_or_can_be_streamed(chance):
    message = {"role": "assistant", "tool_calls": [{"id": "1"}]}
    reply = mutate_json(chance, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {}})
    path = chance.choice([rollouts.CHAT, rollouts.TEXT])
    with contextlib.suppress(errors.InvalidRequest):
        streamed = completions.response(path, 200, completions.parse_reply(path, 200, json.dumps(reply).encode()), {})
        *events, last, _ = streamed.body.split(b"\n\n")
        assert last == b"data: [DONE]" and all(json.loads(event.removeprefix(b"data: ")) for event in events)
