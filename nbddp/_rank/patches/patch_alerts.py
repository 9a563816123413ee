"""Patches to `warnings`, `logging` and `threading`, in ranks only.

Every rank gives the same warning, and one rank's may be the only sign of trouble. So these go to the kernel,
which shows each once. A handler of ours on the root logger would turn the user's `basicConfig` into a no-op.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import traceback
import types
import warnings
from collections.abc import Mapping
from typing import Any

from nbddp._compat import library_files
from nbddp._protocol import messages
from nbddp._rank import imports
from nbddp._rank.link import Link

handled_loggers: list[str] = []


class _Default(int):
    """A level that nobody asked for."""


def install(link: Link) -> None:
    show, emit, handle = warnings.showwarning, logging.StreamHandler.emit, logging.Logger.handle

    def show_warning(
        message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        if file is not None or not link.is_open:
            return show(message, category, filename, lineno, file, line)
        text = warnings.formatwarning(message, category, filename, lineno, line)
        link.post(messages.Alert(text, text))

    def emit_record(handler: Any, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING or not link.is_open or not _is_console(handler.stream):
            return emit(handler, record)
        try:  # the key leaves out the time and the rank, which a format may add
            link.post(messages.Alert(record.getMessage(), handler.format(record) + "\n"))
        except Exception:
            handler.handleError(record)

    def handle_record(logger: logging.Logger, record: logging.LogRecord) -> None:
        unasked = record.levelno < logging.WARNING and isinstance(logger.getEffectiveLevel(), _Default)
        if not unasked or not library_files.is_library(record.pathname):
            handle(logger, record)
            if handled_loggers and link.is_open and not logger.disabled:
                _pass_on(link, logger, record)

    def thread_failed(failed: Any) -> None:
        if failed.exc_type is not SystemExit:
            text = "".join(["Exception in a thread:\n", *traceback.format_exception(failed.exc_value)])
            link.post(messages.Alert(text, text))

    warnings.showwarning, threading.excepthook = show_warning, thread_failed
    logging.StreamHandler.emit = emit_record  # type: ignore[method-assign,assignment]
    logging.Logger.handle = handle_record  # type: ignore[method-assign,assignment]
    logging.root.setLevel(_Default(logging.INFO))
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)


def _pass_on(link: Link, logger: logging.Logger, record: logging.LogRecord) -> None:
    chain = [logger]
    while chain[-1].propagate and chain[-1].parent is not None:
        chain.append(chain[-1].parent)
    if not any(each.name in handled_loggers for each in chain) or not logger.filter(record):
        return
    with contextlib.suppress(Exception):  # arguments that do not fit the format, which its own handlers report
        fields = {name: each for name, each in vars(record).items() if type(each) in (str, int, float, bool)}
        failure = record.exc_text or (record.exc_info and logging.Formatter().formatException(record.exc_info)) or None
        files = [
            handler.baseFilename for each in chain for handler in each.handlers if hasattr(handler, "baseFilename")
        ]
        link.post(messages.LogRecord({**fields, "msg": record.getMessage(), "args": (), "exc_text": failure}, files))


def set_levels(levels: Mapping[str, int]) -> None:
    """Those of the notebook's loggers. A library sets its own as it is imported, so they are set again then."""
    for name, level in levels.items():
        _set_level(name, level)
        if name:
            imports.after_import(name.partition(".")[0], functools.partial(_set_level, name, level))


def _set_level(name: str, level: int, _: types.ModuleType | None = None) -> None:
    if logging.getLogger(name).level != level or not name:
        logging.getLogger(name).setLevel(level)


def _is_console(stream: Any) -> bool:
    try:
        return stream.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False
