"""Decisions and parsers alone. No packet is sent."""

import socket
import ssl
import struct
from ipaddress import ip_address

import pytest
from hypothesis import given, settings, strategies as st

from dsec_nodeagent.network import dns, packets
from dsec_nodeagent.network.policy import CLOSED, NO_RULE, WITHHELD, Policy, Target
from dsec_nodeagent.network.relay import hosts_asked_for
from dsec_nodeagent.network.settings import NetworkSettings
from dsec_schemas import wire
from dsec_schemas.errors import InfrastructureError, InvalidRequest
from dsec_schemas.operations import SetNetwork

seeded = settings(derandomize=True, database=None, deadline=None)
NOT_PUBLIC = """0.0.0.0 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 168.63.129.16 169.254.169.254 172.16.0.1
192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::10.0.0.1
64:ff9b::a00:1 2002:a00:1:: 2001::1 fd00:ec2::254 fe80::1 fec0::1 ff0e::1"""


def refusal(rules, name, address, port, *, ours=False, **operator):
    policy = Policy(rules, NetworkSettings(**operator))
    return policy.refusal(Target(name, address and ip_address(address), port), ours=ours)


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_no_rule_of_a_user_opens_an_address_that_is_not_public(address):
    rules = ["public", "0.0.0.0/0", "example.com", "apt", *([] if ":" in address else [address])]
    for name in (None, "example.com", "x.deb.debian.org"):
        assert refusal(rules, name, address, 80) == CLOSED


@pytest.mark.parametrize(
    ("rules", "name", "port", "reason"),
    [
        ([], "example.com", None, NO_RULE),
        (["example.com"], "www.example.com", 443, NO_RULE),
        (["*.example.com"], "badexample.com", 443, NO_RULE),
        (["*.example.com"], "a.b.example.com", 443, None),
        ([" Example.COM.:443\r\n"], "example.com", 443, None),
        (["pypi"], "files.pythonhosted.org", 443, None),
        (["pypi"], "pypi.org", 22, NO_RULE),
        (["npm"], "registry.npmjs.org", 443, None),
        (["apt"], "de.archive.ubuntu.com", 80, None),
        (["public", "pypi:hide=x"], "example.com", None, None),
        (["public", "pypi:hide=x"], "pypi.org", None, WITHHELD),
        (["pypi.org", "pypi:before=2024-01-01"], "pypi.org", 443, WITHHELD),
        (["pypi", "pypi:before=2024-01-01T10:00Z"], "files.pythonhosted.org", None, WITHHELD),
    ],
)
def test_names(rules, name, port, reason):
    for address in (None, "11.1.1.2", "2a00::1"):
        assert refusal(rules, name, address, port) == reason


def test_what_the_operator_opens_and_closes():
    assert refusal(["10.0.0.5"], None, "10.0.0.5", 80, network_open=["10.0.0.0/8"]) is None
    assert refusal(["10.0.0.5"], None, "10.0.0.5", 80, network_open=["10.0.0.0/8"], ours=True) == CLOSED
    assert refusal(["10.0.0.5"], None, "10.0.0.5", 80, network_open=["10.0.0.5:80"], ours=True) is None
    assert refusal(["public"], "a.example", "11.1.1.2", 80, network_closed=["11.1.1.0/24"]) == CLOSED


def test_the_strictest_hiding_holds():
    rules = ["pypi:hide=A_b, c", "pypi:before=2025-01-01", "pypi:hide=d", "pypi:before=2024-01-01"]
    mirror = Policy(rules, NetworkSettings()).mirror
    assert (mirror.packages, mirror.before.isoformat()) == ({"a-b", "c", "d"}, "2024-01-01T00:00:00+00:00")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("https://example.com", "not a URL"),
        ("example.com:0", "port"),
        ("example.com:80-90", "port"),
        ("10.0.0.1/8", "host bits"),
        ("2130706433", "octets"),
        ("[::1]:80", "IPv6"),
        ("bücher.example", "xn--"),
        ("pypi:before=yesterday", "YYYY-MM-DD"),
        ("pypi:hide=", "NAME"),
        ("*", "a domain"),
        ("", "a domain"),
    ],
)
def test_a_bad_rule_is_explained(rule, cause):
    with pytest.raises(InvalidRequest, match=cause):
        wire.build(SetNetwork, network=[rule])


@seeded
@given(st.binary(max_size=300))
def test_any_question_is_read_or_turned_down(rest):
    if question := dns.Question.read(b"id\1\0\0\1\0\0\0\0\0\0" + rest):
        assert rest.lower().startswith(
            b"".join(bytes([len(part)]) + part.encode() for part in question.name.split("."))
        )
    assert dns.Question.read(rest[:16]) is None


def folded(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total


@seeded
@given(st.binary(min_size=20, max_size=20), st.integers(0, 65535), st.integers(0, 65535))
def test_checksums_hold_when_a_packet_is_answered_and_turned_around(segment, source, destination):
    packet = bytearray(packets.reset(bytes(12) + socket.inet_aton("240.0.0.2") + bytes([11, 1, 1, 2]) + segment))
    packets.turn_around(memoryview(packet), source, destination)
    assert folded(packet[:20]) == folded(packet[12:] + struct.pack("!HH", 6, 20)) == 0xFFFF


def test_a_server_name_is_found_however_the_hello_is_cut():
    tls = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out := ssl.MemoryBIO(), server_hostname="a.example")
    with pytest.raises(ssl.SSLWantReadError):
        tls.do_handshake()
    hello = out.read()
    assert {hosts_asked_for(hello[:size]) for size in range(1, len(hello))} == {None}
    in_records = b"".join(hello[:3] + len(part).to_bytes(2) + part for part in (hello[5:50], hello[50:]))
    assert hosts_asked_for(hello) == hosts_asked_for(in_records) == ["a.example"]
    assert hosts_asked_for(b"SSH-2.0-x\r\n") == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NETWORK_OPEN", "10.0.0.0/8"),
        ("NETWORK_OPEN", '["10.0.0.1/8"]'),
        ("NETWORK_SERVICES", '{"db": ["db.example:5432"]}'),
        ("PYPI_INDEX", "https://me:secret@[::1]/simple"),
    ],
)
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"DSEC_{name}", value)
    with pytest.raises(InfrastructureError, match=f"(?i){name}") as caught:
        NetworkSettings.load()
    assert "secret" not in str(caught.value)
