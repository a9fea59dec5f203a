"""share() on Windows, where it starts the user's daemon on a pipe."""

import os

import pytest
from attnd import _prefix_store, _session, _windows
from sharing import computed, left_padded, question, twins


@pytest.fixture
def socket(monkeypatch):
    """In place of the user's usual pipe, at which other tests expect no daemon."""
    name = f"share-{os.urandom(8).hex()}"
    monkeypatch.setattr(_session, "default_socket", lambda: name)
    yield name
    _windows._daemons[name].kill()


def test_share_starts_a_daemon_that_stays_and_goes_on_with_the_next(socket):
    pair = twins(implementation="sdpa")
    assert computed(*pair, question(0)) == 140

    _prefix_store.forget()
    pair = twins(implementation="sdpa")
    assert computed(*pair, **left_padded(question(1), question(2, 130)), num_beams=2) == 12

    _windows._daemons[socket].kill()
    _windows._daemons[socket].wait()
    assert [computed(*pair, question(seed)) for seed in (3, 4)] == [140, 12]
