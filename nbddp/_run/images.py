"""The images that a run logged. The pixels stay in the run's folder until they are asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, overload

from nbddp._run import previews
from nbddp._storage import image_files

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_IN_A_STRIP = 8


@dataclass(frozen=True)
class LoggedImage:
    """One image: its `step`, the `path` of its PNG file, and `open()` for its pixels."""

    name: str
    step: int
    path: Path

    def open(self) -> Image:
        """As a PIL image."""
        import PIL.Image

        with PIL.Image.open(self.path) as image:
            return image.copy()

    def _repr_png_(self) -> bytes:
        return self.path.read_bytes()


class ImageSequence(Sequence[LoggedImage]):
    """One name's images, by step. It shows as a strip."""

    def __init__(self, run_dir: Path, name: str, rows: list[tuple[int, int]]) -> None:
        self._run_dir, self._name, self._rows = run_dir, name, rows

    @property
    def steps(self) -> list[int]:
        return [step for step, _ in self._rows]

    @overload
    def __getitem__(self, index: int) -> LoggedImage: ...

    @overload
    def __getitem__(self, index: slice) -> ImageSequence: ...

    def __getitem__(self, index: int | slice) -> LoggedImage | ImageSequence:
        if isinstance(index, slice):
            return ImageSequence(self._run_dir, self._name, self._rows[index])
        step, token = self._rows[index]
        return LoggedImage(self._name, step, self._run_dir / image_files.file_of(self._name, step, token))

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        steps = f", steps {self._rows[0][0]} to {self._rows[-1][0]}" if self._rows else ""
        return f"<{len(self)} image{'' if len(self) == 1 else 's'} of {self._name!r}{steps}>"

    def _repr_html_(self) -> str:
        count = min(len(self), _MOST_IN_A_STRIP)
        chosen = (self[round(at * (len(self) - 1) / max(1, count - 1))] for at in range(count))
        cards = [previews.card(each.path, "", f"step {each.step:,}", previews.SMALL) for each in chosen]
        return previews.row(cards, f"{count} of {len(self):,}. Slice it for others." if count < len(self) else "")


class Images(Mapping[str, ImageSequence]):
    """What `nbddp.log_image` recorded: `images["samples"]` is a sequence, each with its `step`."""

    def __init__(self) -> None:
        self._listing = image_files.Listing()

    def _read(self, run_dir: Path, *, skip: bool = False) -> None:
        """What the folder has gained since the last call. `skip` passes over that."""
        self._listing.read(run_dir, skip=skip)

    def _latest(self) -> list[LoggedImage]:
        named = list(self._listing.by_name.items())
        return [ImageSequence(self._listing.run_dir, name, [rows.latest()])[0] for name, rows in named]

    def __getitem__(self, name: str) -> ImageSequence:
        if (rows := self._listing.by_name.get(name)) is None:
            raise KeyError(f"No image was logged as {name!r}. The run logged: {', '.join(self) or 'none'}.")
        return ImageSequence(self._listing.run_dir, name, rows.valid())

    def __contains__(self, name: object) -> bool:
        return name in self._listing.by_name

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._listing.by_name))

    def __len__(self) -> int:
        return len(self._listing.by_name)

    def __repr__(self) -> str:
        return f"<Images {'; '.join(f'{name}: {len(each)}' for name, each in self.items()) or '(empty)'}>"

    def _repr_html_(self) -> str | None:
        """The latest of each name."""
        latest = self._latest()
        cards = [previews.card(each.path, each.name, f"step {each.step:,}") for each in latest[: previews.MOST]]
        more = len(latest) - len(cards)
        return previews.row(cards, f"and {more} more in run.images" if more else "") if cards else None
