"""One pass of a loader on one rank, from its feed to the batches that the loop gets."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Generator, Iterator
from typing import Any

from nbddp._compat import user_code
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.distributed import roll_call
from nbddp._rank.loop import fingerprints
from nbddp._training import positions, ranks
from nbddp._training.batches import to_device
from nbddp._training.data import lockstep, loop_body, row_order
from nbddp._training.data.feeds import Feed, Layout, Step
from nbddp._training.positions import Position

_REMEDY = "Evaluate under torch.no_grad(), or pass exact=True to nbddp.loader: then each sample comes once."


class Pass:
    def __init__(self, position: Position, feed: Feed, batch_size: int | None, limit: int | None) -> None:
        self._position, self._feed, self._limit = position, feed, limit
        _, _, self._is_exact, self._evaluates = position.kind
        self._is_shared = ranks.team()[1] > 1
        self._body = loop_body.Observed() if self._is_shared else None
        self._served = row_order.Served(
            feed.layout,
            (position.kind[:3], batch_size),
            is_unbatched=batch_size is None,
            may_gather_in_loop=feed.layout is not Layout.BLOCKS or self._is_exact,
            evaluates=self._evaluates,
        )
        self._steps_before = 0 if context.current is None else context.current.steps
        self._is_resumed = bool(position.given)
        self._is_alone = False  # in training
        self.is_current = True  # until another pass takes its position over
        self.length: int | None = None  # once it has come to its end

    @property
    def is_at_first_batch(self) -> bool:
        """Whether it may yet turn out to be only a look at one batch."""
        steps = 0 if context.current is None else context.current.steps
        return len(self._served.rows) == 1 and steps == self._steps_before

    def batches(self) -> Generator[Any, None, None]:
        position, latest, served, device = self._position, positions.latest_batch, self._served, ranks.device()
        given = first = position.given or 0
        is_on_cpu, is_unreported = device.type == "cpu", self._feed.digest is not None and self._is_shared
        try:
            steps = self._steps()
            for _ in itertools.islice(steps, given - self._feed.skipped):
                pass
            if position.resume_at is not None:
                positions.rejoin_random_streams()
            latest.drawing()
            for step in itertools.islice(steps, None if self._limit is None else max(0, self._limit - given)):
                if step.repeats and (step := self._without_repeats(step)) is None:  # type: ignore[assignment]
                    continue
                position.given = given = given + 1
                served.rows.append(step.rows)
                latest.drawn(position)
                row_order.in_loop = served
                yield step.batch if is_on_cpu else to_device(step.batch, device)
                position.count_pass()
                if is_unreported:
                    is_unreported = not self._report_order()
                latest.drawing()
            position.count_pass()
            position.given, self.length = None, given - first
            latest.drawn(None)
            self._account_for_repeats()
        finally:
            if self.is_current:
                position.left_at, position.given = position.given, None
            self._close()

    def _steps(self) -> Iterator[Step]:
        feed, body = self._feed, self._body
        # A collective from a prefetching thread would fall between the loop's own.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if body is None or not feed.may_be_uneven or self._is_exact or not is_main_thread:
            return feed.steps
        if feed.stand_in is not None:
            feed.steps = self._or_a_stand_in(feed.steps)
        return lockstep.together(feed, self._ranks_wait_for_each_other, hands_over=not self._evaluates)

    def _ranks_wait_for_each_other(self) -> bool:
        assert self._body is not None
        if self._body.has_collectives or (self._is_resumed and not self._evaluates):
            return True
        if self._evaluates or not self._body.has_trained or self._is_alone:
            return False
        self._is_alone = roll_call.of_all(("nbddp.loader", "training", self._position.kind)) is None
        return not self._is_alone

    def _end_of_loop(self) -> roll_call.Key:
        assert self._body is not None
        return "nbddp.loader", "end", self._position.kind, self._position.epoch, self._body.collectives_before

    def _or_a_stand_in(self, steps: Iterator[Step]) -> Iterator[Step]:
        """A rank with no sample gets a batch only if rank 0 cannot finish its loop without it."""
        assert self._feed.stand_in is not None
        if (step := next(steps, None)) is not None:
            yield step
        elif roll_call.of_main(self._end_of_loop(), True) is None:
            batch = self._feed.stand_in()
            rows = fingerprints.batch_length(batch) or 1
            yield Step(batch, rows, rows)

    def _without_repeats(self, step: Step) -> Step | None:
        """The repeats that keep training's batches equal are not for a loop that only measures. None leaves it out."""
        body, served = self._body, self._served
        if body is not None and served.rows and not self._evaluates and not body.has_trained:
            if step.trimmed is not None and (body.has_run_a_model or self._feed.is_sequential):
                return Step(step.trimmed(), step.rows - step.repeats)
            if step.repeats == step.rows and body.has_run_a_model and not body.has_collectives:
                return None
        served.repeats[len(served.rows)] = step.repeats
        return step

    def _account_for_repeats(self) -> None:
        body, served = self._body, self._served
        if body is None or not served.repeats or served.was_left_out or body.has_trained:
            return
        count = sum(served.repeats.values())
        repeated = f"rank {ranks.rank()} was given {count} sample{'s' if count > 1 else ''} again"
        if self._evaluates:
            warnings.warn(
                f"This loop has collectives, and the data has too few samples for its last step, so {repeated}. "
                "nbddp.gather leaves those out, but a sum of your own counts them. A batch_size above 1 avoids that.",
                stacklevel=3,
            )
        elif body.has_run_a_model:
            raise RuntimeError(
                f"This loop ran a model and took no step. With gradients on, a pass is filled up for training, so "
                f"{repeated}, and a metric would count those twice. {_REMEDY}"
            )
        elif self._feed.is_sequential:
            warnings.warn(
                f"With gradients on, a pass is filled up for training, so {repeated}. {_REMEDY}", stacklevel=3
            )

    def _report_order(self) -> bool:
        """Once the pass has been trained on, the kernel compares its order between the ranks."""
        if (rank := context.current) is None or self._evaluates:
            return True
        if rank.steps == self._steps_before:
            return False
        key = self._position.kind, self._steps_before
        rank.send(messages.Evidence("order", key, "", (self._feed.digest, user_code.line())))
        return True

    def _close(self) -> None:
        if row_order.in_loop is self._served:
            row_order.in_loop = None
        if self._body is None:
            return
        if self._feed.stand_in is not None and ranks.is_main():
            roll_call.of_main(self._end_of_loop(), True)
        if self._body.has_trained and not self._evaluates:
            row_order.forget()
        elif self._evaluates or self._is_exact or self._feed.is_sequential or self._body.has_run_a_model:
            row_order.note_finished(self._served)
