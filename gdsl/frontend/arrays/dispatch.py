"""What a traced array's operators and methods call.

Those operations are themselves written on traced arrays, so `numpy_api` fills these in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

subscript: Callable[[Any, Any], Any]
ufunc: Callable[[np.ufunc, str, Sequence[Any], dict[str, Any]], Any]
function: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
