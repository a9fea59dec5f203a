"""What direct mode does before it needs a GPU."""

import attnd
import pytest
from attnd import _abi, _direct


@pytest.mark.parametrize(("value", "portable"), [("", False), ("auto", False), ("portable", True)])
def test_the_environment_chooses_the_kernels(monkeypatch, value, portable):
    monkeypatch.setenv("ATTND_KERNELS", value)
    monkeypatch.setattr(_abi, "make", lambda _, options: options.portable)
    assert _direct._open.__wrapped__(0) is portable


def test_unknown_kernels_are_refused(monkeypatch):
    monkeypatch.setenv("ATTND_KERNELS", "hopper")
    with pytest.raises(attnd.InvalidError, match="ATTND_KERNELS: is 'hopper' but must be auto or portable"):
        _direct._open.__wrapped__(0)
