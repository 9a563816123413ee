"""Patches to Lightning, in ranks only, each with its reason."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from nbddp._rank import context, imports
from nbddp._rank.link import Link
from nbddp._rank.patches import frameworks, patching

_ADVICE = "Leave out `devices` and `strategy`, or set devices to the number of ranks and strategy='ddp'."


def install(link: Link) -> None:
    def warn(owner: Any, *_: Any, **__: Any) -> None:
        frameworks.warn_if_alone(link, f"Lightning's {type(owner).__name__}", owner.world_size, _ADVICE)

    def patch_trainer(module: types.ModuleType) -> None:
        _use_the_ranks(module.Trainer)
        patching.before(module.Trainer, "fit", warn)

    def patch_fabric(module: types.ModuleType) -> None:
        _use_the_ranks(module.Fabric)
        patching.after(module.Fabric, "__init__", warn)
        patching.before(module.Fabric, "log_dict", lambda _, metrics, step=None: frameworks.record(metrics, step))

    patches: dict[str, Callable[[types.ModuleType], None]] = {
        "trainer.trainer": patch_trainer,
        "trainer.connectors.callback_connector": _draw_with_tqdm,
        "trainer.connectors.logger_connector.logger_connector": _record_metrics,
        "accelerators.cpu": _count_the_ranks,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for name, patch in patches.items():
            imports.after_import(f"{package}.{name}", patch)
    for package in ("lightning.fabric", "lightning_fabric"):
        imports.after_import(f"{package}.fabric", patch_fabric)
        imports.after_import(f"{package}.accelerators.cpu", _count_the_ranks)


def _use_the_ranks(cls: Any) -> None:
    """`ddp_notebook`, `ddp_fork` and `ddp_spawn` would start more processes in each rank."""
    init = cls.__init__
    nodes_default = inspect.signature(init).parameters["num_nodes"].default

    @functools.wraps(init)
    def plain_ddp(self: Any, *args: Any, **kwargs: Any) -> None:
        if context.current is None:  # in a script under torchrun, between two launches
            return init(self, *args, **kwargs)  # type: ignore[no-any-return]
        if isinstance(strategy := kwargs.get("strategy"), str):
            for own in ("ddp_notebook", "ddp_fork", "ddp_spawn"):
                kwargs["strategy"] = strategy = strategy.replace(own, "ddp")
        if (nodes := context.current.world_size // context.current.local_world_size) != nodes_default:
            kwargs.setdefault("num_nodes", nodes)
        init(self, *args, **kwargs)

    cls.__init__ = plain_ddp


def _count_the_ranks(module: types.ModuleType) -> None:
    """On the CPU the default is one device, and each rank would train alone."""
    assert context.current is not None
    ranks = context.current.local_world_size
    module.CPUAccelerator.auto_device_count = staticmethod(lambda: ranks)


def _draw_with_tqdm(module: types.ModuleType) -> None:
    """Where rich is installed it draws the bar, for a terminal."""
    vars(module)["_RICH_AVAILABLE"] = False


def _record_metrics(module: types.ModuleType) -> None:
    def logs(connector: Any, metrics: Any, step: int | None = None) -> None:
        if not connector.trainer.sanity_checking:
            frameworks.record(metrics, connector.trainer.global_step if step is None else step)

    patching.before(getattr(module, "_LoggerConnector", None), "log_metrics", logs)
