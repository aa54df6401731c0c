"""How the ranks come to save or stop at one common step."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tlcoord._state.ranks import Ranks

# Quick steps share one vote, and it runs beside the next step. After a slow step the ranks wait for their vote, so that
# a stop does not take another step.
_SECONDS_BETWEEN_VOTES = 0.5
_MOST_STEPS_BETWEEN_VOTES = 50


class Ballot(NamedTuple):
    stops: bool
    is_ready_for_snapshot: bool
    is_checkpoint_due: bool
    is_writing: bool


class Decision(NamedTuple):
    stops: bool = False
    takes_snapshot: bool = False
    takes_checkpoint: bool = False


class Votes:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._period = 1  # in steps
        self._steps = 0  # since the last vote
        self._voted_at = time.monotonic()
        self._pending: Callable[[], list[float]] | None = None

    def is_due(self) -> bool:
        return self._steps + 1 >= self._period

    def after_step(self, make_ballot: Callable[[], Ballot]) -> Decision:
        """All ranks must call it, and get the same decision."""
        is_due = self.is_due()
        self._steps += 1
        if self._pending is None and is_due:
            ballot, now = make_ballot(), time.monotonic()
            step_seconds = (now - self._voted_at) / self._steps
            self._pending = self._ranks.begin_max(
                [
                    ballot.stops,
                    not ballot.is_ready_for_snapshot,
                    ballot.is_checkpoint_due,
                    ballot.is_writing,
                    step_seconds,
                ]
            )
            self._voted_at, self._steps = now, 0
            if self._period > 1:
                return Decision()
        if self._pending is None:
            return Decision()
        stops, holds_snapshot_back, is_checkpoint_due, is_writing, step_seconds = self._pending()
        self._pending = None
        self._period = max(1, min(_MOST_STEPS_BETWEEN_VOTES, int(_SECONDS_BETWEEN_VOTES / step_seconds)))
        return Decision(bool(stops), not holds_snapshot_back, bool(is_checkpoint_due and not is_writing))
