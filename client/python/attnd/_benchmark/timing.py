"""The one method by which attnd and its peers are timed: sustained, in turns, on the host's clock."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import torch

ATTND = "attnd"
ROUNDS = 3
TURN_SECONDS = 0.08  # long enough for a card to settle at the clock that its power limit allows

Step = Callable[[], object]


@dataclasses.dataclass
class Row:
    kind: str
    name: str
    dtype: str
    direction: str  # "forward", or "training" for the forward and the backward pass together
    us: dict[str, float] = dataclasses.field(default_factory=dict)  # by ATTND or a peer's name
    errors: dict[str, str] = dataclasses.field(default_factory=dict)  # likewise

    @property
    def best_peer(self) -> str | None:
        return min((side for side in self.us if side != ATTND), key=self.us.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over attnd's."""
        peer = self.best_peer
        return self.us[peer] / self.us[ATTND] if peer and ATTND in self.us else None

    def note_error(self, side: str, error: Exception) -> None:
        self.errors[side] = str(error).strip().partition("\n")[0] or type(error).__name__


def seconds_each(step: Step, count: int, device: torch.device) -> float:
    wait: Step = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count


def microseconds(steps: dict[str, Step], device: torch.device) -> dict[str, float]:
    """The median time of each side's step. Each must have run before, so that nothing is left to compile."""
    counts = {
        side: max(1, round(TURN_SECONDS / seconds_each(step, 1, device))) for side, step in steps.items()
    }
    times: dict[str, list[float]] = {side: [] for side in steps}
    for _ in range(ROUNDS):
        for side, step in steps.items():
            times[side].append(seconds_each(step, counts[side], device))
    return {side: statistics.median(seconds) * 1e6 for side, seconds in times.items()}
