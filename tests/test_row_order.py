"""No figure depends on the order of a table's rows, beyond chance."""

import numpy as np
import pytest
from fleets import definition
from hypothesis import given, settings
from hypothesis import strategies as st

from brigand.common.spec.options import ALGORITHMS
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.reward_models import Bounded
from brigand.common.stats.ties import best_arm
from brigand.lab.simulator import outcome_of

RUNS = 40


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("arms", "agents", "horizon"), [(2, 4, 25), (6, 2, 10), (30, 2, 5)])
def test_among_equal_arms_the_first_rows_get_no_more_wins_or_pulls_than_the_last(algorithm, arms, agents, horizon):
    options = {"algorithm": algorithm, "agents": agents, "horizon": horizon}
    outcomes = [outcome_of(definition([1e-4] * arms, seed=seed, **options)) for seed in range(RUNS)]
    wins = np.mean([outcome.leader < arms // 2 for outcome in outcomes])
    pulls = np.mean([outcome.evidence.pulls[: arms // 2].sum() / (agents * horizon) for outcome in outcomes])
    # Three standard deviations, were each run a coin's toss.
    assert (wins, pulls) == pytest.approx((0.5, 0.5), abs=1.5 / RUNS**0.5)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(99, 101), st.integers(0, 1)), min_size=1, max_size=8),
    st.randoms(),
    st.integers(0, 99),
)
def test_the_same_counts_name_the_same_winner_in_any_order(rows, random, seed):
    def winner(order):
        chosen, (pulls, wins) = definition([0.5] * len(rows), seed=seed), np.array(rows, float)[order].T
        chosen.arms[:] = [f"arm-{row}" for row in order]
        evidence = Evidence(pulls, wins, 0 * wins)
        return order[best_arm(chosen, evidence, Bounded(0, 1, False).posterior(evidence), np.arange(len(rows)))]

    first = winner(list(range(len(rows))))
    assert first == winner(random.sample(range(len(rows)), len(rows)))
    assert rows[first][1] == max(wins for _, wins in rows)
