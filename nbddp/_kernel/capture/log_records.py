"""The ranks' log records, for the notebook's own handlers. What is for the console, the ranks have printed."""

from __future__ import annotations

import logging
import sys

from nbddp._protocol import messages
from nbddp._supervisor.observers import Observer

_sorted_out: tuple[list[logging.Logger | logging.PlaceHolder], list[logging.Logger]] = [], []


def _loggers() -> list[logging.Logger]:
    """Without torch's and nbddp's own, which follow from the environment, in the ranks as here."""
    global _sorted_out
    if (everyone := list(logging.root.manager.loggerDict.values())) != _sorted_out[0]:  # there are hundreds
        real = (each for each in everyone if isinstance(each, logging.Logger))
        _sorted_out = everyone, [each for each in real if not each.name.startswith(("torch", "nbddp"))]
    return _sorted_out[1]


def _handlers(logger: logging.Logger) -> list[logging.Handler]:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    kept = (each for each in logger.handlers if not isinstance(each, logging.NullHandler))
    return [each for each in kept if not any(getattr(each, "stream", each) is console for console in consoles)]


def levels() -> dict[str, int]:
    """Those that are set. "" is the root."""
    found = {each.name: each.level for each in _loggers() if each.level}
    return found if logging.root.level == logging.WARNING else {"": logging.root.level, **found}


def handled() -> list[str]:
    return [each.name for each in (logging.root, *_loggers()) if each.handlers and _handlers(each)]


class Handlers(Observer):
    label = "A logging handler"

    def log_record(self, record: messages.LogRecord) -> None:
        _hand_over(record)


def _hand_over(message: messages.LogRecord) -> None:
    record = logging.makeLogRecord(message.fields)
    logger: logging.Logger | None = logging.getLogger(record.name)
    if logger is None or not logger.isEnabledFor(record.levelno) or not logger.filter(record):
        return
    while logger is not None:
        for handler in _handlers(logger):
            if record.levelno >= handler.level and getattr(handler, "baseFilename", None) not in message.files:
                try:
                    handler.handle(record)
                except Exception:
                    handler.handleError(record)
        logger = logger.parent if logger.propagate else None
