"""When to look at the rewards, and when to run the filter. Looking is cheap, so a broken arm is left within seconds."""

import numpy as np

from brigand.common.live.inference.beliefs import Beliefs
from brigand.common.live.tally import TICK_S, Tally


class PacingConstants:
    # The filter runs once the evidence since the last change has grown by this share, or by the second while the
    # shares stay put; but not more often than once per so many arms.
    GROWTH, CALM_GROWTH, ARMS_PER_DECISION = 0.1, 0.25, 8
    # If a second has passed, it also runs after this many rewards: fewer while the shares move by more than STIR.
    LEAST_PATIENCE, MOST_PATIENCE, STIR = 32, 512, 0.02
    # And at once if the rewards' surprise, less what chance gives each time, adds up to this many nats.
    ALARM, ALLOWANCE = 4.0, 0.7
    # The rewards are looked at once a tick, but within these numbers of decisions, and within this time.
    FEWEST, MOST, LONGEST_S = 4, 16_384, 600.0


class Pacing:
    def __init__(self, window: float) -> None:
        self._window, self._patience = window, PacingConstants.LEAST_PATIENCE
        self.review_decisions, self.review_s = 1, TICK_S
        # Page's cumulative sum (1954) of surprise.
        self.alarm = 0.0
        self._waiting = self._decisions = 0.0
        self._reviewed_at = self._ran_at = -np.inf
        self._began = np.inf

    def review(self, fresh: Tally, beliefs: Beliefs, now: float) -> bool:
        """Take note of what has come since the last review. True if the filter should run."""
        (decisions, rewards, _), elapsed = fresh.sums.tolist(), now - self._reviewed_at
        self._decisions += decisions
        self._waiting += max(decisions, rewards) if self._window else rewards
        least = max(len(beliefs) / PacingConstants.ARMS_PER_DECISION, 1)
        share = (
            PacingConstants.CALM_GROWTH if self._patience == PacingConstants.MOST_PATIENCE else PacingConstants.GROWTH
        )
        growth = max(share * (beliefs.decisions - beliefs.changed_at), least)

        in_a_tick = decisions * TICK_S / elapsed if elapsed > 0 else PacingConstants.MOST
        unrewarded = PacingConstants.GROWTH * (self._decisions - beliefs.decisions)
        most = max(min(max(in_a_tick, PacingConstants.FEWEST), PacingConstants.MOST), least)
        self.review_decisions, self._reviewed_at = int(min(max(growth, unrewarded), most)), now
        if self._window:
            # A decision and its reward must fall in the same tick.
            self.review_s = (now // TICK_S + 1) * TICK_S - now
            self._began = min(self._began, now)
            pause = min(max(min(self._window, now - self._began) / 16, TICK_S), PacingConstants.LONGEST_S)
            return self._waiting >= growth or abs(now - self._ran_at) >= pause
        self.review_s = min(
            max(PacingConstants.FEWEST * TICK_S / max(in_a_tick, 1e-9), TICK_S), PacingConstants.LONGEST_S
        )
        if rewards and beliefs.decisions:
            self.alarm = max(self.alarm + _surprise(fresh, beliefs), 0)
        impatient = self._waiting >= self._patience and abs(now - self._ran_at) >= 1
        return self._waiting >= growth or impatient or self.alarmed

    @property
    def alarmed(self) -> bool:
        return self.alarm > PacingConstants.ALARM

    def ran(self, now: float) -> None:
        self._waiting, self.alarm, self._ran_at = 0.0, 0.0, now

    def stirred(self, by: float) -> None:
        """Take note of how far the shares have moved."""
        patience = self._patience // 2 if by > PacingConstants.STIR else 2 * self._patience
        self._patience = min(max(patience, PacingConstants.LEAST_PATIENCE), PacingConstants.MOST_PATIENCE)


def _surprise(fresh: Tally, beliefs: Beliefs) -> float:
    """Σ n · KL(what was seen, what was expected), less the allowance, over the cells."""
    scale, present = beliefs.scale, beliefs.present
    cells = fresh.table[:, fresh.raw & (fresh.table[4] > 0)]
    arms, pulls = cells[1].astype(np.int64), cells[4]
    worth, seen = present.worth[arms], (cells[5] / pulls - scale.origin) / scale.unit
    nats = scale.divergence(seen, present.mean[arms], present.noise[arms]) @ (pulls * worth / (pulls + worth))
    return float(nats) - PacingConstants.ALLOWANCE * len(arms)
