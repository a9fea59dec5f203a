"""What `import sageattention` finds under `python -m attnd run`, unless it is installed."""

from .core import *  # noqa: F403

# The release whose interface this follows.
__version__ = "2.2.0"
