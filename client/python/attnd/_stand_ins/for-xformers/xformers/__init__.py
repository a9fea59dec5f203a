"""What `import xformers` finds under `python -m attnd run`, unless it is installed."""

from . import ops
from .version import __version__

__all__ = ["__version__", "ops"]
