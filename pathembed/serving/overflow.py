"""Redoing the tiles that overflow a precision in the next one up."""

import logging
import threading
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from pathembed.arrays import Pixels, Vectors
from pathembed.errors import DeviceError, ModelError, UsageError
from pathembed.serving.encoder import Encoder, NotFiniteError
from pathembed.serving.loading import Loader
from pathembed.serving.setups import STEPS, Setup

logger = logging.getLogger(__name__)


class SteppingUp:
    """An encoder with a second one behind it, which is loaded at the first overflow.

    A check on a few tiles cannot promise that no later tile passes fp16's 65,504.
    """

    def __init__(self, encoder: Encoder, loader: Loader, setups: Sequence[Setup]) -> None:
        self.description, self.runtime = encoder.description, encoder.runtime
        self.device, self.precision = encoder.device, encoder.precision
        self.batch_size, self.concurrency = encoder.batch_size, encoder.concurrency
        step = STEPS.index(encoder.precision)
        self._setups = [it for it in setups if STEPS.index(it.precision) > step]
        self._encoder, self._loader = encoder, loader
        self._higher: Encoder | None = None
        self._closed = False
        self._loading = threading.Lock()

    def encode(self, tiles: Pixels) -> Vectors:
        try:
            return self._encoder.encode(tiles)
        except NotFiniteError as overflow:
            vectors, higher = overflow.vectors, self._step_up()
            if higher is None:
                raise
        # Tiles do not affect each other, so the rest of the batch stands.
        spoiled = ~np.isfinite(vectors).all(axis=1)
        vectors[spoiled] = higher.encode(np.asarray(tiles)[spoiled])
        return vectors

    def close(self) -> None:
        self._encoder.close()
        with self._loading:
            self._closed = True
            if self._higher:
                self._higher.close()

    def _step_up(self) -> Encoder | None:
        with self._loading:
            if self._closed:
                raise UsageError("This encoder is closed.")
            while self._higher is None and self._setups:
                setup = self._setups.pop(0)
                try:
                    with closing(self._loader):
                        encoder = self._loader.open(setup)
                except (DeviceError, ModelError) as error:
                    logger.warning(
                        "%s cannot take over from %s. %s", setup.name, self.precision, error
                    )
                    continue
                self._higher = SteppingUp(encoder, self._loader, self._setups)
                logger.warning(
                    "Some tiles overflow %s in %s. They are encoded in %s.",
                    *(self.precision, self.description.name, setup.precision),
                )
            return self._higher
