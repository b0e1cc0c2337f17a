"""Whether a node is drained. Its agent keeps that in a file, which outlasts a restart of the whole host."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable

from dsec_common.settings import Settings
from dsec_nodeagent.moving.messages import Staying
from dsec_schemas import wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.nodes import Drain, Draining, Holdup

log = logging.getLogger(__name__)
REASONS_SHOWN, SANDBOXES_SHOWN = 20, 3


class Drainage:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.home / f"drained-{settings.node}.json"
        self._reasons: dict[str, list[str]] = {}
        self.request: Drain | None = None
        try:
            self.request = wire.decode(Drain, self._path.read_bytes())
        except FileNotFoundError:
            pass
        except InvalidRequest as error:
            log.error("%s cannot be read, so the node stays drained and keeps its containers: %s", self._path, error)
            self.request = Drain()

    def change(self, request: Drain | None) -> None:
        if request:
            with open(draft := self._path.with_suffix(".draft"), "wb", buffering=0) as file:
                file.write(wire.encode(request))
                os.fsync(file.fileno())
            draft.rename(self._path)
        else:
            self._path.unlink(missing_ok=True)
        self.request, self._reasons = request, {}

    def note(self, answers: Iterable[Staying]) -> None:
        self._reasons = defaultdict(list)
        for answer in answers:
            for reason, ids in answer.reasons.items():
                self._reasons[reason] += ids

    def progress(self, held: set[str]) -> Draining:
        still = {reason: [key for key in ids if key in held] for reason, ids in self._reasons.items()}
        holdups = [
            Holdup(reason=why, count=len(ids), sandboxes=ids[:SANDBOXES_SHOWN]) for why, ids in still.items() if ids
        ]
        holdups.sort(key=lambda holdup: -holdup.count)
        return Draining(drained=bool(self.request), sandboxes=len(held), waiting_for=holdups[:REASONS_SHOWN])
