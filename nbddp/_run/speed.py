"""Where the time of a step goes, from the steps that all ranks have timed."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from statistics import median
from typing import Literal

from nbddp._protocol.messages import StepTime
from nbddp._run.job import Job

Bottleneck = Literal["data", "compute", "communication", "straggler"]
_Step = Sequence[StepTime]  # by rank

_FEWEST_STEPS = 10
_LARGE = 0.25  # of a step
_COLOURS = {"data": "#d29922", "compute": "#2da44e", "communication": "#2f81f7", "straggler": "#e5534b"}


class Speed:
    """Where the time of the latest steps went. It does not change: ask the run again for a newer one.

    bottleneck: "data", "communication" or "straggler", whichever takes most, if that is a quarter of a step or more.
        Otherwise "compute". None with too few steps to tell.
    slowest_rank: the straggler, if it is mostly the same rank.
    shares: for each rank, the fraction of a step that each of the four takes.
    split: with auto=True, the fraction of a step in which the ranks worked on their own rows. Otherwise None.
    """

    def __init__(self, job: Job) -> None:
        self.bottleneck: Bottleneck | None = None
        self.slowest_rank: int | None = None
        self.shares: list[dict[str, float]] = []
        self.split: float | None = None
        self._sentence = "There are too few optimizer steps to tell where their time goes."
        self._on_cpu = job.description.gpus is None
        self._seconds = 0.0
        measured = [view.step_times for view in job.status.ranks]
        times = [_with_iterators_as_data(each, on_cpu=self._on_cpu) for each in measured]
        self._has_loader = any(time.data for each in measured for time in each)
        self._lead: float | None = None  # the share of a step, as far as it counts as computing
        steps = _typical(_timed_by_all(times))
        if len(steps) >= _FEWEST_STEPS:
            self.shares = [_shares(steps, rank) for rank in range(len(steps[0]))]
            self._seconds = sum(each.total for step in steps for each in step) / len(steps) / len(self.shares)
            if any(step[0].split is not None for step in steps):
                self.split = sum(step[0].split or 0.0 for step in steps) / sum(step[0].total for step in steps)
            if leads := [each.lead for step in steps for each in step if each.lead is not None]:
                self._lead = sum(leads) / len(leads) / self._seconds
            self._judge(steps)
            if self.split is not None:
                self._sentence += f" {self.split:.0%} of a step is split over the ranks; each does the rest whole."

    def _judge(self, steps: list[_Step]) -> None:
        size = len(self.shares)
        caused, by_data = _delays(steps)
        late = max(range(size), key=caused.__getitem__)
        is_one_rank = size > 1 and caused[late] > (1 + 1 / size) / 2 * sum(caused)  # halfway from its turn to always
        waited = sum(each["straggler"] for each in self.shares)
        for_late = (waited - self.shares[late]["straggler"]) / max(1, size - 1)
        data = [each["data"] for each in self.shares]
        for_data = by_data / sum(caused) if any(caused) else 0.0
        # Where loaders stall in turns, to wait for another rank's loader is to wait for data too.
        costs: dict[Bottleneck, float] = {
            "data": min(data) if is_one_rank else (sum(data) + for_data * waited) / size,
            "communication": sum(each["communication"] for each in self.shares) / size,
            "straggler": for_late if is_one_rank else (1 - for_data) * waited / size,
        }
        worst = max(costs, key=costs.__getitem__)
        self.bottleneck = worst if costs[worst] >= _LARGE else "compute"
        self.slowest_rank = late if is_one_rank and costs["straggler"] >= _LARGE else None
        self._sentence = self._advice(f"{costs[worst]:.0%} of a step", has_slow_loader=for_data > 0.5)

    def _advice(self, share: str, *, has_slow_loader: bool) -> str:
        if self.bottleneck == "data" and not self._has_loader:
            return (
                f"Waiting for data takes {share}, in a generator or an iterator: make that an IterableDataset, and "
                "load it with workers (num_workers), or preprocess ahead."
            )
        if self.bottleneck == "data":
            return f"Waiting for data takes {share}: give the loader more workers (num_workers), or preprocess ahead."
        if self.bottleneck == "communication":
            advice = "with DDP accumulate gradients under no_sync()" if self.split is None else "fewer ranks"
            return f"Communication between the ranks takes {share}: use a larger batch, or {advice}."
        if self.bottleneck == "compute":
            return self._advice_on_computing()
        if self.slowest_rank is None:
            return (
                f"Waiting for the slowest rank, which varies, takes {share}: even out the batches' work, as by "
                "grouping samples by length, and check that the ranks have the machine to themselves."
            )
        advice = (
            "its loader is slower, so give it more workers, or even out the shards"
            if has_slow_loader
            else "check whether it has extra work, longer samples, or another program on its device"
        )
        return f"The other ranks wait for rank {self.slowest_rank} for {share}: {advice}."

    def _advice_on_computing(self) -> str:
        """What is not known to be a wait counts as computing, but need not be the model's."""
        if self._lead is not None and self._lead >= _LARGE:
            return (
                f"The loop's own code takes {self._lead:.0%} of a step before the model's forward pass begins: if it "
                "makes the batches there, move that into a DataLoader with workers (num_workers), or preprocess ahead."
            )
        computing = sum(each["compute"] for each in self.shares) / len(self.shares)
        advice = "try torch.compile, or GPUs" if self._on_cpu else "try mixed precision, torch.compile or more GPUs"
        if self._lead is None and not self._has_loader:
            return (
                f"Computing takes {computing:.0%} of a step, which includes making the batches, since they come from "
                f"no DataLoader: if that is slow, move it into one with workers. Otherwise {advice}."
            )
        return f"Computing takes {computing:.0%} of a step, and no wait stands out: for more speed, {advice}."

    def _warning(self) -> str:
        """For the run's display."""
        return "" if self.bottleneck in (None, "compute") else self._sentence

    def __repr__(self) -> str:
        rows = (", ".join(f"{name} {share:.0%}" for name, share in shares.items()) for shares in self.shares)
        return "\n".join([*(f"rank {rank}: {row}" for rank, row in enumerate(rows)), self._sentence])

    def _repr_html_(self) -> str:
        row = "display: flex; align-items: center; column-gap: 12px; flex-wrap: wrap"
        lines = [
            f'<div style="{row}"><span style="opacity: .65; width: 4em">rank {rank}</span>{_bar(shares)}</div>'
            for rank, shares in enumerate(self.shares)
        ]
        if lines:
            keys = [f'<span><span style="color: {to}">&#9632;</span> {name}</span>' for name, to in _COLOURS.items()]
            pace = f'<span style="opacity: .65">{self._seconds * 1000:,.1f} ms a step</span>'
            lines.append(f'<div style="{row}; font-size: 12px">{"".join(keys)}{pace}</div>')
        font = "font: 13px/1.6 var(--jp-ui-font-family, system-ui, sans-serif)"
        return f'<div style="{font}">{"".join(lines)}<div>{escape(self._sentence)}</div></div>'


def _bar(shares: dict[str, float]) -> str:
    parts = "".join(
        f'<div title="{name} {share:.0%}" style="width: {share:.1%}; background: {_COLOURS[name]}">'
        f"{f'{share:.0%}' if share >= 0.1 else ''}</div>"
        for name, share in shares.items()
    )
    style = "display: flex; width: 360px; height: 16px; border-radius: 4px; overflow: hidden; text-align: center"
    return f'<div style="{style}; color: white; font-size: 11px; line-height: 16px">{parts}</div>'


def _with_iterators_as_data(times: Sequence[StepTime], *, on_cpu: bool) -> Sequence[StepTime]:
    """A rank's leads count as waits for data if it was seen in a generator or an iterator for most of that time.

    With no DDP model there is no lead, and the sightings are all there is. They tell nothing of a device, which may be
    busy meanwhile.
    """
    if not times or not (seen := times[-1].iterating):
        return times
    if all(each.lead is None for each in times):
        return (
            [each._replace(data=each.data + min(_own(each), seen * each.total)) for each in times] if on_cpu else times
        )
    if 2 * seen * sum(each.total for each in times) < sum(each.lead or 0.0 for each in times):
        return times
    return [each._replace(data=each.data + (each.lead or 0.0), lead=0.0) for each in times]


def _timed_by_all(by_rank: list[Sequence[StepTime]]) -> list[_Step]:
    numbered = [{each.step: each for each in times if each.total > 0} for times in by_rank]
    common = [step for step in (numbered[0] if numbered else ()) if all(step in each for each in numbered)]
    return [[each[step] for each in numbered] for step in common]


def _own(time: StepTime) -> float:
    return max(0.0, time.total - time.data - time.waiting)


def _typical(steps: list[_Step]) -> list[_Step]:
    """Not those in which a rank did a whole step's more work than usual, as to compile, evaluate or save.

    Long waits stay: a loader with four workers may stall at every fourth batch, and at no other.
    """
    if not steps:
        return []
    slack = median(step[0].total for step in steps)
    limits = [median(map(_own, times)) + slack for times in zip(*steps, strict=True)]
    return [step for step in steps if all(_own(each) <= limit for each, limit in zip(step, limits, strict=True))]


def _shares(steps: list[_Step], rank: int) -> dict[str, float]:
    """The rank that comes last waits for nobody, so its wait is the transfer itself."""
    transfer = sum(min(each.waiting for each in step) for step in steps)
    seconds = {
        "data": sum(step[rank].data for step in steps),
        "compute": sum(_own(step[rank]) for step in steps),
        "communication": transfer,
        "straggler": sum(step[rank].waiting for step in steps) - transfer,
    }
    return {name: each / sum(seconds.values()) for name, each in seconds.items()}


def _delays(steps: list[_Step]) -> tuple[list[float], float]:
    """For each rank, the seconds that others waited for it. And how many of all those its loader explains."""
    caused, by_data = [0.0] * len(steps[0]), 0.0
    for step in steps:
        last = min(step, key=lambda each: each.waiting)
        caused[step.index(last)] += sum(each.waiting - last.waiting for each in step)
        by_data += sum(max(0.0, min(each.waiting - last.waiting, last.data - each.data)) for each in step)
    return caused, by_data
