"""Collecting the errors in a table, so that one run reports them all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gdsl.errors import DataError

_SHOWN = 20


class _Several(DataError):
    messages: list[str]


class Faults:
    """Within `with Faults() as faults`, a step under `faults.noted()` lets the next one run."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self._add(error)

    def _add(self, error: DataError) -> None:
        found = error.messages if isinstance(error, _Several) else [str(error)]
        self.messages += [message for message in found if message not in self.messages]

    def __enter__(self) -> Faults:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self.messages or not isinstance(error, DataError | None):
            return
        if error is not None:
            self._add(error)
        if len(self.messages) == 1:
            raise DataError(self.messages[0]) from None
        lines = self.messages[:_SHOWN] + ["..."] * (len(self.messages) > _SHOWN)
        several = _Several("\n  ".join([f"There are {len(self.messages):,} faults.", *lines]))
        several.messages = self.messages
        raise several from None
