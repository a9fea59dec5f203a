"""The module in which SageAttention defines its functions."""

from attnd._sageattention import *  # noqa: F403
