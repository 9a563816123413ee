"""What a model's call can read and change beside its arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._compat import internals, library_files
from nbddp._rank.auto import generators
from nbddp._transfer.state import code

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_BY_VALUE = frozenset([bool, str, type(None)])
_CONTAINERS = (dict, list, set)
_LARGEST = 10_000  # items of a container that is searched for others
_DEPTH = 3


class Survey(NamedTuple):
    """A model as it is before one call."""

    settings: tuple[Any, ...]  # with others it may compute something else
    tensors: list[torch.Tensor]  # its parameters, and its attributes that need a gradient
    is_hooked: bool


def survey(model: nn.Module) -> Survey:
    settings, tensors, hooks, classes = list[Any](), list[torch.Tensor](), list[Any](), dict[type, None]()
    for module in model.modules():
        held = vars(module)
        classes[type(module)] = None
        settings += map(setting_of, held.values())
        tensors += [each for each in held["_parameters"].values() if each is not None]
        tensors += [each for each in held.values() if type(each) is torch.Tensor and each.requires_grad]
        for name in _FORWARD_HOOKS:
            hooks += held[name].values()
        if any(held[name] for name in _BACKWARD_HOOKS):
            return Survey((), tensors, True)
    for cls in classes:
        settings += (setting_of(scope.get(name)) for scope, name in _globals_read_by(cls))
    settings += (*classes, len(hooks), *(each.is_leaf for each in tensors))
    return Survey(tuple(settings), tensors, any(map(_is_the_users, hooks)))


def setting_of(value: Any) -> Any:
    """Of a number only whether it is zero, since a weight that warms up has a new value at each step."""
    if type(value) in _BY_VALUE:
        return value
    return (type(value), value == 0) if type(value) in (int, float) else type(value)


def _is_the_users(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    function = hook if inspect.isroutine(hook) else type(hook).__call__
    body = getattr(function, "__code__", None)
    return body is None or not library_files.is_library(body.co_filename)


@functools.lru_cache(256)
def _users_methods(cls: type) -> list[types.FunctionType]:
    methods = (inspect.unwrap(each) for base in cls.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    return [
        each for each in methods if inspect.isfunction(each) and not library_files.is_library(inspect.getfile(each))
    ]


@functools.lru_cache(256)
def _globals_read_by(cls: type) -> list[tuple[dict[str, Any], str]]:
    methods = [each for each in _users_methods(cls) if each.__name__ != "__init__"]
    named = [(each.__globals__, name) for each in methods for name in sorted(code.uses(each.__code__).words)]
    return [(scope, name) for scope, name in named if name in scope]


class Snapshot:
    """The contents of all that a model's code may assign to: its attributes, its classes' and the globals it names."""

    def __init__(self, model: nn.Module, *more: Any) -> None:
        self._holders: dict[int, tuple[Any, Any]] = {}
        roots: list[Any] = [*more, *map(vars, model.modules())]
        for cls in dict.fromkeys(map(type, model.modules())):
            if methods := _users_methods(cls):
                self._hold(cls)
                roots += [cell for each in methods for cell in each.__closure__ or ()]
                roots += [each for name, each in vars(cls).items() if not name.startswith("__")]
            for scope, name in _globals_read_by(cls):
                self._hold(scope)
                roots.append(scope.get(name))
        for root in roots:
            self._search(root, _DEPTH)
        self._generators = generators.Own(roots)
        self._drawn_to = self._generators.read()

    def _hold(self, holder: Any) -> None:
        self._holders[id(holder)] = holder, _content(holder)

    def _search(self, obj: Any, depth: int) -> None:
        if id(obj) in self._holders or isinstance(obj, (torch.Tensor, nn.Module, type, types.ModuleType)):
            return
        if isinstance(obj, (*_CONTAINERS, types.CellType)):
            self._hold(obj)
            content = self._holders[id(obj)][1]
            for item in content.values() if depth and len(content) <= _LARGEST else []:
                self._search(item, depth - 1)
        elif type(obj) is tuple and depth:
            for item in obj[:_LARGEST]:
                self._search(item, depth - 1)
        elif not callable(obj) and type(attributes := getattr(obj, "__dict__", None)) is dict:
            self._search(attributes, depth)

    def restore(self) -> list[Any]:
        """Undo what was assigned since. Returns that, with where it was."""
        changes: list[Any] = []
        for at, (holder, before) in enumerate(self._holders.values()):
            now = _content(holder)
            new = {key: value for key, value in now.items() if before.get(key, before) is not value}
            if new or len(now) != len(before):
                changes.append((at, len(now), list(new.values())))
                _put_back(holder, before, now)
        if (drawn_to := self._generators.read()) != self._drawn_to:
            changes.append(drawn_to)
            self._generators.write(self._drawn_to)
        return changes


def _content(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return {0: holder.cell_contents}
        return {}
    if isinstance(holder, set):
        return {id(each): each for each in holder}
    return dict(vars(holder) if isinstance(holder, type) else holder if isinstance(holder, dict) else enumerate(holder))


def _put_back(holder: Any, before: dict[Any, Any], now: dict[Any, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = before.get(0)
    elif isinstance(holder, list):
        holder[:] = before.values()
    elif isinstance(holder, set):
        holder.clear()
        holder.update(before.values())
    else:
        is_class = isinstance(holder, type)
        for key in now.keys() - before.keys():
            delattr(holder, key) if is_class else holder.pop(key)
        for key, value in before.items():
            if now.get(key, now) is not value:
                setattr(holder, key, value) if is_class else holder.update({key: value})


@contextlib.contextmanager
def without_zero_weights(tensors: list[torch.Tensor]) -> Iterator[None]:
    """A layer that begins at zero would hide whatever comes before it."""
    plain = (each.data for each in tensors if type(each.data) is torch.Tensor and each.layout is torch.strided)
    zeros = [each for each in plain if each.dtype.is_floating_point and each.element_size() > 1 and not each.any()]
    try:
        for each in zeros:
            each.copy_(torch.arange(each.numel(), device=each.device).float().cos().view(each.shape) / 16)
        yield
    finally:
        for each in zeros:
            each.zero_()


def has_gradient_hooks(tensor: torch.Tensor, ours: int) -> bool:
    """Such a hook would see one rank's part of the gradient."""
    after = internals.find(tensor, "_post_accumulate_grad_hooks") or ()
    return bool(internals.find(tensor, "_backward_hooks")) or len(after) > ours
