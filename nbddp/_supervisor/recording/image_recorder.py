"""Writes the logged images into the run's folder as they come. None stays in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from nbddp._protocol import messages
from nbddp._run.images import LoggedImage
from nbddp._run.status import Status
from nbddp._storage import image_files
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.observers import Observer, Observers
from nbddp._supervisor.plan import FolderOptions


class ImageRecorder(Observer):
    label = "The writer of images"

    def __init__(self, status: Status, folder: Callable[[], RunFolder], observers: Observers) -> None:
        """`folder` makes one if the run has none."""
        self._status, self._folder, self._observers = status, folder, observers
        self._writer = image_files.Writer()
        self._goes_on = self._complained = False

    def open(self, asked: FolderOptions) -> None:
        """Once the folder is open. As with the metrics, a resumed run has the earlier images, and a later cell not."""
        self._goes_on = asked.goes_on is not None
        self._writer = image_files.Writer(goes_on=self._goes_on)
        if self._status.folder is not None:
            self._status.images._read(self._status.folder.path, skip=not asked.resume)

    def attempt(self) -> None:
        self._writer = image_files.Writer(goes_on=self._goes_on)

    def png(self, image: messages.Png) -> None:
        with self._going_on_regardless():
            run_dir = self._folder().path
            logged = LoggedImage(image.name, *self._writer.add(run_dir, image.name, image.step, image.data, image.time))
            self._status.images._read(run_dir)
            self._observers.tell(lambda each: each.image(logged))

    def rewind(self, times: dict[int, float]) -> None:
        if (folder := self._status.folder) is not None and (times or not self._goes_on):
            with self._going_on_regardless():
                self._writer.rewind(folder.path, times.get(0, 0.0))
                self._status.images._read(folder.path)

    @contextlib.contextmanager
    def _going_on_regardless(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                self._complained = True
                self._observers.note(
                    f"Cannot write an image ({error}). The run goes on, and those that cannot be written are lost."
                )
