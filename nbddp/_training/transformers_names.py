"""From transformers 5, many models name or join their tensors otherwise than their published files do.

transformers has the rules for that, and `from_pretrained` applies them. This applies them to tensors that are unread.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._compat import dtensors
from nbddp._rank.sharded import fsdp_internals


class _Source(NamedTuple):
    key: str
    pattern: str  # of the rule that takes it
    tensor: Any


class _Converted:
    """Stands for a StoredTensor. Each rank reads all that it is made of, such as one layer's experts."""

    def __init__(self, blank: torch.Tensor, read: Callable[[], torch.Tensor]) -> None:
        self.shape, self.dtype, self.read = blank.shape, blank.dtype, read

    def copy_into(self, target: torch.Tensor) -> None:
        dtensors.copy_part(target, self.read())


def as_in_the_model(model: nn.Module, own: Collection[str], saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A file's tensors, under the names of the model's `own` keys wherever transformers knows them."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return saved
    with fsdp_internals.own_classes(model):  # some rules are found by the name of the class
        rules = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known = dict.fromkeys(own, True)
    result: dict[str, Any] = {}
    groups: dict[str, list[_Source]] = {}
    for key in sorted(saved, key=loading.dot_natural_key):  # the order in which experts are stacked
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            result[key] = saved[key]
        elif pattern is None:
            result[name] = saved[key]
        else:
            groups.setdefault(name, []).append(_Source(key, pattern, saved[key]))
    for name, sources in groups.items():
        convert = functools.partial(_convert, model, by_pattern[sources[0].pattern], name, sources)
        for target, blank in convert(_blank).items():
            result[target] = _Converted(blank, lambda convert=convert, target=target: convert(_read)[target])  # type: ignore[misc]
    return result


def _convert(
    model: nn.Module, rule: Any, name: str, sources: list[_Source], load: Callable[[Any], torch.Tensor]
) -> dict[str, torch.Tensor]:
    rule = copy.deepcopy(rule)  # it collects its tensors
    for source in sources:
        rule.add_tensor(name, source.key, source.pattern, functools.partial(load, source.tensor))
    made = rule.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


def _blank(stored: Any) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _read(stored: Any) -> torch.Tensor:
    return stored.read()  # type: ignore[no-any-return]
