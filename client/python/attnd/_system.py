"""What differs between Linux and Windows."""

import sys

if sys.platform == "win32":
    from . import _windows as system
else:
    from . import _linux as system

__all__ = ["system"]
