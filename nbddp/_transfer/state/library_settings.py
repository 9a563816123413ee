"""Global settings of the process, Python, NumPy, scikit-learn, pandas and matplotlib. None is imported for this."""

from __future__ import annotations

import contextlib
import os
import pickle
import resource
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nbddp._compat import internals

_reading_umask = threading.Lock()  # it is read only by setting it


class _Settings(NamedTuple):
    library: str
    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Any, str, Any], object]


def _of_pandas(pandas: Any) -> dict[str, Any]:
    def flat(options: dict[str, Any], prefix: str) -> dict[str, Any]:
        inner = (
            flat(each, f"{prefix}{key}.") if type(each) is dict else {prefix + key: each}
            for key, each in options.items()
        )
        return {key: value for each in inner for key, value in each.items()}

    config = internals.find(pandas, "_config.config")
    known, now = (
        internals.find(config, "_registered_options", {}),
        flat(internals.find(config, "_global_config", {}), ""),
    )
    return {key: each for key, each in now.items() if key in known and each != known[key].defval}


def _set_in_pandas(pandas: Any, key: str, value: Any) -> None:
    pandas.reset_option(key) if value is NotImplemented else pandas.set_option(key, value)


def _of_matplotlib(matplotlib: Any) -> dict[str, Any]:
    defaults, now = matplotlib.rcParamsDefault, dict.items(matplotlib.rcParams)
    changed = {
        key: each for key, each in now if each is not dict.get(defaults, key) and each != dict.get(defaults, key)
    }
    return {key: each for key, each in changed.items() if not key.startswith(("backend", "interactive"))}


def _set_in_matplotlib(matplotlib: Any, key: str, value: Any) -> None:
    matplotlib.rcParams[key] = matplotlib.rcParamsDefault[key] if value is NotImplemented else value


def _umask(_: Any) -> int:
    with _reading_umask:
        os.umask(mask := os.umask(0o077))
    return mask


def _allow_open_files(_: Any, wanted: int) -> None:
    """A cluster's node may allow more than the kernel's machine, or not as many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _set_locale(locale: Any, name: str) -> None:
    with contextlib.suppress(locale.Error):  # a cluster's node may lack it
        locale.setlocale(locale.LC_ALL, name)


def _single(library: str, get: Callable[[Any], Any], set_: Callable[[Any, Any], object]) -> _Settings:
    return _Settings(library, lambda module: {"": get(module)}, lambda module, _, value: set_(module, value))


_ALL = {
    "recursion": _single("sys", lambda _: sys.getrecursionlimit(), lambda _, limit: sys.setrecursionlimit(limit)),
    "digits": _single("sys", lambda _: sys.get_int_max_str_digits(), lambda _, most: sys.set_int_max_str_digits(most)),
    "umask": _single("os", _umask, lambda _, mask: os.umask(mask)),
    "files": _single("os", lambda _: resource.getrlimit(resource.RLIMIT_NOFILE)[0], _allow_open_files),
    "zone": _single("time", lambda time: (time.tzname, time.timezone), lambda time, _: time.tzset()),  # from TZ
    "locale": _single("locale", lambda locale: locale.setlocale(locale.LC_ALL), _set_locale),
    "decimal": _Settings(
        "decimal",
        lambda decimal: {key: getattr(decimal.getcontext(), key) for key in ("prec", "rounding")},
        lambda decimal, key, value: setattr(decimal.getcontext(), key, value),
    ),
    "csv": _single("csv", lambda csv: csv.field_size_limit(), lambda csv, limit: csv.field_size_limit(limit)),
    "logging": _single("logging", lambda each: each.root.manager.disable, lambda each, level: each.disable(level)),
    "errors": _Settings("numpy", lambda np: np.geterr(), lambda np, key, value: np.seterr(**{key: value})),
    "printing": _single("numpy", lambda np: np.get_printoptions(), lambda np, each: np.set_printoptions(**each)),
    "sklearn": _Settings("sklearn", lambda sk: sk.get_config(), lambda sk, key, value: sk.set_config(**{key: value})),
    "pandas": _Settings("pandas", _of_pandas, _set_in_pandas),
    "matplotlib": _Settings("matplotlib", _of_matplotlib, _set_in_matplotlib),
}


def read() -> dict[tuple[str, str], bytes]:
    """Pickled, so that a rank which never imports the library need not load them."""
    found = {}
    for group, settings in _ALL.items():
        with contextlib.suppress(KeyError, AttributeError):  # not imported, or only half
            for key, value in settings.read(sys.modules[settings.library]).items():
                with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # such as a formatter
                    found[group, key] = pickle.dumps(value)
    return found


def library_of(group: str) -> str:
    return _ALL[group].library


def write(group: str, key: str, pickled: bytes | None, library: Any) -> None:
    """None is for the default."""
    with contextlib.suppress(AttributeError, TypeError):  # it names a function of the notebook's
        _ALL[group].write(library, key, NotImplemented if pickled is None else pickle.loads(pickled))
