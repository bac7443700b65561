"""From a Python function to a program. Each part imports only from those before it:
`program`, `arrays`, `language`, `interpreter`, `api` and `inspect`.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

# Stored pickles name the module of each function and class that a model holds.
_MOVED = {
    "functions": "api.functions",
    "gradients": "api.gradients",
    "layers": "api.layers",
    "reductions": "language.reductions",
    "state": "program.randomness",
}


def _alias(old: str, new: str) -> types.ModuleType:
    def attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__name__}.{new}"), name)

    module = types.ModuleType(f"{__name__}.{old}")
    vars(module)["__getattr__"] = attribute
    return module


sys.modules.update({f"{__name__}.{old}": _alias(old, new) for old, new in _MOVED.items()})
