"""Late-bound hooks for a traced array's operators and methods.

Their implementations themselves use traced arrays, so `numpy_api` sets these when it is imported.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

subscript: Callable[[Any, Any], Any]
ufunc: Callable[[np.ufunc, str, Sequence[Any], dict[str, Any]], Any]
function: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
