"""Tells what looks like a password or a token, by its name or by its form, so that it is written to no file."""

from __future__ import annotations

import functools
import os
import re

LEFT_OUT = "<left out>"

_ALWAYS = re.compile(r"(^|_)(secrets?|passw(or)?d|pwd_?hash|passphrase|credentials?|(api|access|private)_?key)(_|$)")
_IF_OPAQUE = re.compile(r"(^|_)(token|key|auth|authorization|bearer|pass|cookie|pat)$")  # unlike pad_token or sort_key
_NO_SECRET = re.compile(r"_(file|path|dir|name|env|var)$")
_OPAQUE = re.compile(r"(?=.*\d)(\w+ )?[\w+/=.:~-]{8,}|[\w+/=.:~-]{20,}")
_FORMS = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}"
    r"|(AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
    r"|(?<=://)[^\s/:@'\"{}]+:[^\s/@'\"{}]+(?=@)"  # in a URL
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^\"']*"
)
_ASSIGNED = re.compile(r"""(\w+)["']?\]?\s*(?::\s*str\s*=|[=:])\s*(["'])([^"'\n{}]+)\2""")
_SHORTEST = 6  # characters of a variable's value that is looked for elsewhere


@functools.lru_cache(4096)
def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower().strip("_")


def is_credential(name: str, value: object) -> bool:
    if not isinstance(value, (str, bytes)) or not value or len(value) > 10_000:
        return False
    text, words = value if isinstance(value, str) else value.decode("latin-1"), _words(name)
    if _ALWAYS.search(words) and not _NO_SECRET.search(words):
        return True
    return bool((_IF_OPAQUE.search(words) and _OPAQUE.fullmatch(text)) or _FORMS.search(text))


_last: tuple[dict[object, object], dict[str, str]] = {}, {}


def in_environment() -> dict[str, str]:
    """The name of each environment variable that holds one, by its value."""
    global _last
    if (raw := dict(vars(os.environ).get("_data") or os.environ)) != _last[0]:
        long_ones = ((name, value) for name, value in os.environ.items() if len(value) >= _SHORTEST)
        _last = raw, {value: name for name, value in long_ones if is_credential(name, value)}
    return _last[1]


def as_variable(name: str) -> str:
    """The environment variable that stands for a credential of this name."""
    return _words(name).upper() or "SECRET"


@functools.lru_cache(512)
def _without_typed_ones(source: str) -> str:
    def assigned(found: re.Match[str]) -> str:
        is_one = is_credential(found[1], found[3]) and not found[3].isupper()  # that would be a variable's name
        return found[0][: found.start(3) - found.start()] + LEFT_OUT + found[2] if is_one else found[0]

    return _FORMS.sub(LEFT_OUT, _ASSIGNED.sub(assigned, source))


def without(source: str) -> str:
    """Source, without the credentials that are typed into it."""
    source = _without_typed_ones(source)
    for value in in_environment():
        source = source.replace(value, LEFT_OUT)
    return source
