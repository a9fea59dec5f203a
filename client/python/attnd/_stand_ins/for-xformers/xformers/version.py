"""The release whose interface this follows."""

__version__ = "0.0.32"
