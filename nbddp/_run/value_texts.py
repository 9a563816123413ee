"""The values of trials as short texts that still tell them apart."""

from __future__ import annotations

import functools
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

GAP = "\N{HORIZONTAL ELLIPSIS}"

_WIDTH = 28
_WORD = re.compile(r"\d{1,16}(?:\.\d+)?(?:e[-+]?\d+)?|[^\W\d_]{1,16}|.")


def is_scalar(value: Any) -> bool:
    return isinstance(value, (numbers.Number, str))


def whole(value: Any) -> str:
    """On one line. A class or a function goes by its name."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, (str, os.PathLike)) else getattr(value, "__name__", None) or repr(value)
    return " ".join(str(text).split())


def cut(text: str, width: int) -> str:
    """Without its middle, if it is too long."""
    return text if len(text) <= width else f"{text[: width // 2]}{GAP}{text[len(text) - (width - 1) // 2 :]}"


def brief(value: Any) -> str:
    return cut(whole(value), 40)


def assignments(texts: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in texts.items())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def varying(trials: Iterable[Mapping[str, Any]]) -> tuple[list[str], dict[str, str]]:
    """The names whose values differ between the trials, and the text of each value that they all share.

    A trial that has no values yet, as a study's at its start, does not count. The values of a lone trial all vary.
    """
    known = [each for each in trials if each]
    names = list(dict.fromkeys(name for each in known for name in each))
    if len(known) < 2:
        return names, {}
    first = {name: repr(value) for name, value in known[0].items()}
    alike = [name for name in first if all(name in each and repr(each[name]) == first[name] for each in known)]
    return [name for name in names if name not in alike], {name: brief(known[0][name]) for name in alike}


def by_column(trials: Sequence[Mapping[str, Any]], names: Iterable[str]) -> list[dict[str, str]]:
    """Each trial's texts for those of `names` that it has."""
    rows: list[dict[str, str]] = [{} for _ in trials]
    for name in names:
        having = [at for at, each in enumerate(trials) if name in each]
        for at, text in zip(having, tell_apart([trials[at][name] for at in having]), strict=True):
            rows[at][name] = text
    return rows


def tell_apart(values: Sequence[Any]) -> list[str]:
    """A short text for each value. Numbers get the digits that they need, and long texts lose what they share."""
    floats = {each for each in values if isinstance(each, float)}
    digits = digits_to_tell_apart(floats)
    texts = [f"{each:.{digits}g}" if isinstance(each, float) else whole(each) for each in values]
    shortened = _shortened(tuple(sorted(set(texts))))
    return [shortened[each] for each in texts]


def digits_to_tell_apart(floats: Iterable[float]) -> int:
    distinct = {each for each in floats if each == each}
    return next(
        (count for count in range(4, 17) if len({f"{each:.{count}g}" for each in distinct}) == len(distinct)), 17
    )


@functools.lru_cache(64)
def _shortened(texts: tuple[str, ...]) -> dict[str, str]:
    if len(texts) < 2 or max(map(len, texts)) <= _WIDTH:
        return {each: cut(each, _WIDTH) for each in texts}
    words = [_WORD.findall(each) for each in texts]
    shared = set.intersection(*(set(own) for own, text in zip(words, texts, strict=True) if len(text) > _WIDTH))
    short = [
        text if len(text) <= _WIDTH else _where_it_differs(own, words, shared)
        for text, own in zip(texts, words, strict=True)
    ]
    counts, seen = Counter(short), Counter[str]()
    for at, each in enumerate(short):
        if counts[each] > 1:
            seen[each] += 1
            short[at] = f"{each} #{seen[each]}"
    return dict(zip(texts, short, strict=True))


def _where_it_differs(own: list[str], everyone: list[list[str]], shared: set[str]) -> str:
    """The words at which it parts from each other text, and then as many of the words near those as fit."""
    kept = {_fork(own, other) for other in everyone if other is not own}
    near = {at for fork in kept for at in range(max(0, fork - _WIDTH), min(len(own), fork + _WIDTH))} - kept
    for at in sorted(near, key=lambda at: (own[at] in shared, min(abs(at - fork) for fork in kept), at)):
        if len(_with_gaps(own, {*kept, at})) <= _WIDTH:
            kept.add(at)
        elif own[at] in shared:
            break
    return cut(_with_gaps(own, kept), 2 * _WIDTH)


def _fork(own: list[str], other: list[str]) -> int:
    """The first word that differs, or else the last."""
    differing = (at for at, word in enumerate(own) if at >= len(other) or word != other[at])
    return next(differing, len(own) - 1)


def _with_gaps(words: list[str], kept: set[int]) -> str:
    parts, start = [], 0
    for at in (*sorted(kept), len(words)):
        between = "".join(words[start : min(at, start + 3)])
        parts += [between if len(between) <= 2 else GAP, *words[at : at + 1]]
        start = at + 1
    return "".join(parts)
