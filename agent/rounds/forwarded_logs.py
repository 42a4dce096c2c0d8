"""What a reward function logs in an agent's process reaches the logging of whoever started the agent."""

import logging
import sys
from collections.abc import Callable
from typing import Any

Entry = dict[str, Any]
_PLAIN = (str, int, float, bool, type(None))


def levels() -> dict[str, int]:
    """The caller's, by the name of each logger that has one."""
    loggers = [each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)]
    return {"": logging.root.level} | {each.name: each.level for each in loggers if each.level}


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Entry], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        # The server tells the caller of an agent's troubles, once for the whole fleet.
        if record.name.startswith("brigand.") and record.levelno < logging.WARNING:
            return
        try:
            self.format(record)  # Fills in `message` and `exc_text`.
            plain = {key: value for key, value in vars(record).items() if type(value) in _PLAIN}
            self._send(plain | {"msg": record.message, "args": None})
        except Exception:
            self.handleError(record)


def forward(send: Callable[[Entry], None], callers_levels: dict[str, int]) -> None:
    """In an agent, once the function's module is loaded. Levels that the module has set stay, as do its log files."""
    for name, level in callers_levels.items():
        logger = logging.getLogger(name)
        if logger.level == (logging.NOTSET if name else logging.WARNING):
            logger.setLevel(level)
    own = [each for each in logging.root.handlers if not isinstance(each, _Forwarder)]
    logging.root.handlers = [each for each in own if getattr(each, "stream", None) is not sys.stderr]
    logging.root.addHandler(_Forwarder(send))


def deliver(entry: Entry) -> None:
    """In the caller."""
    logging.getLogger(entry["name"] if entry["name"] != "root" else "").handle(logging.makeLogRecord(entry))
