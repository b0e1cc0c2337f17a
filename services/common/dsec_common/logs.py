"""A service's log, on standard error: one JSON object on each line."""

import json
import logging
import os
import sys
import time

from dsec_common import metrics

RECORDS = metrics.Counter("log_records", "Lines logged.", "level")
_USUAL = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class Formatter(logging.Formatter):
    """What a call passes as `extra` becomes fields."""

    def __init__(self, fields: dict[str, object]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        RECORDS.add(1, level := record.levelname.lower())
        moment = f"{time.strftime('%FT%T', time.gmtime(record.created))}.{int(record.msecs):03}Z"
        line = {"time": moment, "level": level, **self._fields, "logger": record.name, "message": record.getMessage()}
        line |= {name: value for name, value in vars(record).items() if name not in _USUAL}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def setup(service: str) -> None:
    """The level is `DSEC_LOG_LEVEL`."""
    level = os.environ.get("DSEC_LOG_LEVEL", "").strip().upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        sys.exit(f"DSEC_LOG_LEVEL is debug, info, warning or error, not {level.lower()!r}")
    place = {name: value for name in ("node", "replica") if (value := os.environ.get(f"DSEC_{name.upper()}"))}
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter({"service": service, **place, "pid": os.getpid()}))
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)
