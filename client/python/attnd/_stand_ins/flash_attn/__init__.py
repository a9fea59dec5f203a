"""What `import flash_attn` finds under `python -m attnd run`."""

from .flash_attn_interface import *  # noqa: F403

# The release whose interface this follows.
__version__ = "2.8.3"
