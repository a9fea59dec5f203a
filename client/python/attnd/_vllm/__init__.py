"""The attention backend for vLLM.

vLLM calls `register` in each of its processes, whichever backend the user has chosen. So that only gives it a
name, and vLLM imports `backend` if the name is chosen."""

from __future__ import annotations

import logging
from typing import Any

NAME = "ATTND"
BACKEND = f"{__name__}.backend.AttndBackend"
TESTED_RELEASES = ("0.35", "0.36")


def _member() -> Any:
    """Of vLLM's enum of backends."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(NAME, BACKEND)
        # A spawned worker unpickles its configuration before it loads any plugin.
        member.__reduce_ex__ = lambda _protocol: (_member, ())
    return AttentionBackendEnum[NAME]


def register() -> None:
    """The entry point. An exception here would stop a vLLM that was never going to use attnd."""
    try:
        _member()
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("attnd").warning(
            "attnd: this vLLM has no --attention-backend %s, since it takes no new one (%s); install vLLM %s",
            NAME,
            error,
            " or ".join(TESTED_RELEASES),
        )
