"""The interface through which traced operations read Python objects."""

from __future__ import annotations

from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.program.recorder import Source


class Host:
    """The default, which reads objects directly and records no guards.

    The interpreter overrides this, since its objects may come from outside and need guards.
    """

    call_site: Any = None  # of the call that is being made, if it is in the user's source
    is_catching = False  # whether an `except` is open

    def call_with(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords)

    def items(self, value: Any) -> list[Any]:
        """What iterating gives."""
        return list(value[:] if isinstance(value, list | tuple) else value)

    def fixed_items(self, value: Any, what: str) -> list[Any]:
        """As `items`, for `what` needs their number."""
        return self.items(value)

    def plain(self, value: Any) -> Any:
        """`value` as an operand."""
        return value

    def contents(self, value: Any) -> Any:
        """What a container holds."""
        return value

    def for_native(self, value: Any) -> Any:
        """`value` for code that Python runs itself."""
        return value

    def name_outside(self, value: Any) -> str | None:
        """Its name, if the object comes from outside the traced function."""
        return None

    def source_of(self, value: Any) -> Source:
        """Where each call finds an object from outside."""
        raise CompileError("Only a traced function can read a parameter of gdsl's.")

    def set_outside(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of an object from outside, at each call."""
        raise CompileError("Only a traced function can change a parameter of gdsl's.")
