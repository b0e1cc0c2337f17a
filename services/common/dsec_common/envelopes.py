"""A message's subject, reply subject and headers, which the server passes on from any token unchecked.

nats-py stops reading its connection at one that it cannot parse. That would hold a service up for every project, and
a stored create would do so again at each delivery. It has no hook for this, so two of its private parts are replaced.
"""

import re

from nats.aio.client import Client
from nats.protocol import parser

_PRINTABLE = re.compile(rb"[!-~]*")
_INBOX = re.compile(rb"dsec\.[^.]+\.inbox\.")
_ADDRESS = rb"([^ \n]+) +(\d+) +(([^ \n]+) +)?"
"""Only a space parts the fields. nats-py's own pattern also takes a form feed or a vertical tab for one."""


def read_any(client: Client) -> None:
    """From now on, odd bytes in a subject become `?`, and a reply subject that has any is dropped.

    So are headers, except in an inbox, where no token may publish: some would pass for the server's own orders.
    """
    parser.MSG_RE = re.compile(rb"\AMSG %b(\d+)\r\n" % _ADDRESS)
    parser.HMSG_RE = re.compile(rb"\AHMSG %b(\d+) +(\d+)\r\n" % _ADDRESS)
    process = client._process_msg

    async def process_any(sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if not _PRINTABLE.fullmatch(subject):
            subject = re.sub(rb"[^!-~]", b"?", subject)
        if not _PRINTABLE.fullmatch(reply):
            reply = b""
        if headers and not _INBOX.match(subject):
            headers = b""
        await process(sid, subject, reply, data, headers)

    vars(client)["_process_msg"] = process_any
