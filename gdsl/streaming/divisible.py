"""A program that runs by blocks under a memory limit, in a ring, or on a GPU that is too small."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from gdsl.runtime.binding import Binding
from gdsl.runtime.program import Program
from gdsl.runtime.ranks import ALONE

if TYPE_CHECKING:
    from gdsl.streaming.streamer import Streamer


class Divisible(Program):
    @functools.cached_property
    def streamer(self) -> Streamer:
        from gdsl.streaming.streamer import Streamer

        return Streamer(self)

    def run(self, binding: Binding) -> list[np.ndarray]:
        options = binding.options
        if self.device == "cpu" and options.memory_limit is None and options.ranks is ALONE:
            return super().run(binding)
        return self.streamer.run(binding)
