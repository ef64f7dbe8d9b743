"""What torch knows as it calls xfer, and does not pass on."""

import sys
import traceback
from typing import Any


def local_of_caller(function: str, variable: str) -> Any:
    """A variable of the innermost call of `function` on this thread's stack, or None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function:
            return frame.f_locals.get(variable)
    return None
