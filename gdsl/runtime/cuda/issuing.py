"""Handing a list of commands to a GPU: one by one at first, and then as a CUDA graph.

A graph holds its arguments, so it is replayed only for exactly the words that it was captured with.
A training loop comes back to the same few, since memory pools give out the same addresses again.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

import numpy as np

from gdsl.runtime.cuda.cublas import Cublas
from gdsl.runtime.cuda.driver import Commands, Launch, Product

_LEAST_CAPTURED = 3  # commands. Fewer are as quick to issue as a graph
_MOST_GRAPHS, _MOST_SEEN = 64, 256


class Issued:
    def __init__(self, cupy: Any, commands: Commands, cublas: Cublas | None) -> None:
        self._runtime, self._launch = cupy.cuda.runtime, cupy.cuda.driver.launchKernel
        self._items, self._words, self._cublas = commands.items, commands.words, cublas
        # A launch takes the address of each argument. Narrow ones are a word's low bytes.
        self._places = self._words.ctypes.data + 8 * np.arange(len(self._words) + 1)
        self._first_place = self._places.ctypes.data
        self._graphs: dict[bytes, int] = {}
        self._seen: set[bytes] = set()

    def run(self, stream: int, side_stream: int) -> None:
        key = self._words.tobytes()
        if key in self._seen and key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[key] = self._captured(side_stream)
        if key in self._graphs:
            self._runtime.graphLaunch(self._graphs[key], stream)
            return
        self._issue(stream)
        if len(self._items) >= _LEAST_CAPTURED:
            if len(self._seen) == _MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)

    def _issue(self, stream: int) -> None:
        launch, places, words = self._launch, self._first_place, self._words
        for item in self._items:
            if isinstance(item, Launch):
                kernel, blocks, threads, first = item
                arguments = places + 8 * first
                launch(kernel.code.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)
            elif isinstance(item, Product):
                assert self._cublas is not None
                self._cublas.multiply(item, words[item.first : item.first + 6].tolist(), stream)
            else:
                address, size = words[item.first : item.first + 2].tolist()
                self._runtime.memsetAsync(address, 0, size, stream)

    def _captured(self, stream: int) -> int:
        runtime = self._runtime
        # Relaxed, so that what other threads ask of CUDA meanwhile does not end the capture.
        runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
        try:
            self._issue(stream)
        finally:
            graph = runtime.streamEndCapture(stream)
        try:
            ready = runtime.graphInstantiate(graph)
        finally:
            runtime.graphDestroy(graph)
        weakref.finalize(self, _destroy, runtime, ready, os.getpid()).atexit = False
        return ready


def _destroy(runtime: Any, graph: int, pid: int) -> None:
    if os.getpid() == pid:  # a forked child must not call CUDA
        runtime.graphExecDestroy(graph)
