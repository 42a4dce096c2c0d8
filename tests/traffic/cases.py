"""Traffic on which a bandit is easily sure and wrong. Each case yields its replay and the true means at each look."""

import numpy as np

from .replay import DAY, HOUR, MIDNIGHT, Replay


def outage(seed):
    """99%, 97% and 95%; the best fails every call for an hour."""
    replay = Replay(3, seed)
    for best, looks, minutes in ((0.99, 8, 30), (0, 12, 5), (0.99, 12, 5)):
        for _ in range(looks):
            replay.run(60 * minutes, 5, replay.clicks([best, 0.97, 0.95]), most=300)
            yield replay, [best, 0.97, 0.95]


def _latencies(replay, means):
    return lambda arms: np.take(means, arms) * replay.rng.lognormal(-0.02, 0.2, len(arms))


def slowdown(seed):
    """0.8, 1.0 and 1.3 s; the best takes 8 s for an hour."""
    replay = Replay(3, seed, reward="gaussian", goal="minimize")
    for best, looks, minutes in ((0.8, 8, 30), (8, 12, 5), (0.8, 12, 5)):
        for _ in range(looks):
            replay.run(60 * minutes, 5, _latencies(replay, [best, 1.0, 1.3]), most=300)
            yield replay, [best, 1.0, 1.3]


def outlier(seed):
    """100, 120 and 140 ms; one call on the first takes 30 s."""
    replay, means = Replay(3, seed, reward="gaussian", goal="minimize"), [100, 120, 140]
    for look in range(20):
        if look == 3:
            replay.step(0.2, (None, 1, lambda arms: np.where(arms == 0, 30_000, np.take(means, arms))))
        replay.run(2 if look == 3 else 200, 5, _latencies(replay, means))
        yield replay, means


def _revenue(seed, rates, baskets, visits):
    replay = Replay(2, seed, reward="gaussian")
    for _ in range(20):
        replay.run(visits / 100, 5, lambda arms: replay.clicks(rates)(arms) * _latencies(replay, baskets)(arms))
        yield replay, np.multiply(rates, baskets)


def baskets(seed):
    """Baskets near 50, bought by 1.0% and 1.3%."""
    return _revenue(seed, [0.01, 0.013], [50, 50], 6000)


def rare_baskets(seed):
    """2% × 50 against 0.2% × 750."""
    return _revenue(seed, [0.02, 0.002], [50, 750], 20_000)


def _swing(seed, arms, hours, **options):
    replay = Replay(arms, seed, **options)
    phase = replay.rng.uniform(0, DAY)
    for step in range(6 * hours):
        rate = 0.05 + 0.04 * np.sin(2 * np.pi * (phase + replay.seconds + 300) / DAY)
        replay.run(600, 1, replay.clicks([rate] * arms), most=600)
        if step % 6 == 5:
            yield replay, [rate] * arms


def swing(seed):
    """Four equal arms that swing between 1% and 9% over the day."""
    return _swing(seed, 4, 48)


def swing_of_two(seed):
    """The same with two arms."""
    return _swing(seed, 2, 48)


def swing_in_a_window(seed):
    """Four such arms, with a window of 7 days."""
    return _swing(seed, 4, 48, reward_window=7 * DAY)


def _conversions(replay, rates, delays):
    def outcome(arms):
        late = replay.rng.exponential(np.take(delays, arms))
        return np.where(replay.clicks(rates)(arms) & (late < DAY), 1, np.nan), late

    return outcome


def _late(seed, rates, delays):
    replay = Replay(len(rates), seed, reward_window=DAY)
    for _ in range(15):
        replay.run(2 * HOUR, 1, _conversions(replay, rates, delays), most=1800)
        yield replay, np.multiply(rates, -np.expm1(-DAY / np.array(delays)))


def late(seed):
    """6% and 5%, six hours late on average, with a window of a day."""
    return _late(seed, [0.06, 0.05], [6 * HOUR, 6 * HOUR])


def unequally_late(seed):
    """6% six hours late, against 4% ten minutes late."""
    return _late(seed, [0.06, 0.04], [6 * HOUR, 600])


def newcomer(seed):
    """4% and 5%, six hours late with a window of a day; after 30 hours an arm of 7% is added."""
    replay, rates = Replay(3, seed, reward_window=DAY), np.array([0.04, 0.05, 0.07])
    replay.model.adopt(replay.model.definition, retired=[2])
    for _ in range(5):
        replay.run(6 * HOUR, 1, _conversions(replay, rates, [6 * HOUR] * 3), most=3600)
    replay.model.adopt(replay.model.definition)
    for _ in range(12):
        replay.run(2 * HOUR, 1, _conversions(replay, rates, [6 * HOUR] * 3), most=1800)
        yield replay, rates * -np.expm1(-4)


def hanging(seed):
    """To be minimized with a window of 10 s: 1.0 s, 1.2 s, and 0.5 s for a third arm that hangs on half its calls."""
    replay = Replay(3, seed, reward="gaussian", goal="minimize", reward_window=10)

    def calls(arms):
        seconds = _latencies(replay, [1.0, 1.2, 0.5])(arms)
        return np.where((arms == 2) & (replay.rng.random(len(arms)) < 0.5), np.nan, seconds), seconds

    for _ in range(10):
        replay.run(60, 5, calls, most=10)
        yield replay, [1.0, 1.2, (0.5 + replay.model.silence) / 2]


def _audiences(seed, arms, best, groups):
    """`groups(replay)` gives a step's (among, share of the visitors, rates). The truth only orders the arms."""
    replay = Replay(arms, seed)
    replay.offered = replay.taken = 0
    for step in range(120):
        visitors, now = min(10 + 10 * step, 600), groups(replay)
        counts = replay.rng.multinomial(visitors, [share for _, share, _ in now])
        drawn = [(among, count, replay.clicks(rates)) for (among, _, rates), count in zip(now, counts, strict=True)]
        for (among, *_), chosen in zip(now, replay.step(visitors / 5, *drawn), strict=True):
            if step >= 100 and (not among or (best in among and len(among) > 1)):
                replay.offered += len(chosen)
                replay.taken += (chosen == best).sum()
        if step % 6 == 5:
            yield replay, None, best


def forced(seed):
    """A fifth of visitors convert at 30% and may see only the worse arm; the rest at 4% and 6%."""
    return _audiences(seed, 2, 1, lambda _: [([0], 0.2, [0.3, 0.3]), (None, 0.8, [0.04, 0.06])])


def desktops(seed):
    """A third arm, worse than the second, that only desktops may see, where all rates are higher."""
    return _audiences(seed, 3, 1, lambda _: [([0, 1], 0.7, [0.02, 0.03, 0]), (None, 0.3, [0.12, 0.2, 0.14])])


def row(seed):
    """A row of three of five items, whose first place gets the most clicks."""
    rates = np.array([0.1, 0.14, 0.2, 0.07, 0.05])

    def places(replay):
        chances = np.maximum(replay.model.policy(None).probabilities, 1e-300)
        orders = np.argsort(-np.log(chances) - replay.rng.gumbel(size=(8, 5)))
        return [(sorted(order[place:].tolist()), 1 / 24, rates * 0.5**place) for order in orders for place in (2, 1, 0)]

    return _audiences(seed, 5, 2, places)


def random_lists(seed):
    """Lists of five of twenty arms that hardly repeat; visitors offered the worst two convert far more."""
    rates = np.append(np.linspace(0.03, 0.08, 19), 0.12)

    def lists(replay):
        drawn = [sorted(replay.rng.choice(20, 5, replace=False).tolist()) for _ in range(50)]
        return [(among, 0.02, rates + 0.3 * (among[0] < 2)) for among in drawn]

    return _audiences(seed, 20, 19, lists)


def two_markets(seed, each=40):
    """Two markets of 40 arms, whose best meet for one visitor in a hundred; the better is where fewer buy."""
    rest, arms = np.linspace(0.05, 0.1, each - 1), list(range(2 * each))
    rates = np.concatenate([[0.2], rest, [0.3], rest])
    markets = [(arms[:each], 0.495, 3 * rates), (arms[each:], 0.495, rates), ([0, each], 0.01, rates)]
    return _audiences(seed, 2 * each, each, lambda _: markets)


CASES = {
    case.__name__: case
    for case in (
        *(outage, slowdown, outlier, baskets, rare_baskets, swing, swing_of_two, swing_in_a_window),
        *(late, unequally_late, newcomer, hanging, forced, desktops, row, random_lists, two_markets),
    )
}


def judged(case, seed):
    """Whether a wrong arm ever reached 0.99, and 0.95; how many intervals held; the best arms' late share; changes."""
    wrong, held = 0.0, []
    for replay, truth, *named in case(seed):
        result = replay.result()
        if result.best_arm is None:
            continue
        scores = np.multiply(truth or [0] if named else truth, -1 if result.spec["goal"] == "minimize" else 1)
        best = named[0] if named else scores.argmax() if np.ptp(scores) else None
        wrong = max(wrong, *(p for arm, p in enumerate(result.p_best.values()) if arm != best))
        if not named:
            ends = zip(result.intervals.values(), truth, strict=True)
            held += [interval[0] <= mean <= interval[1] for interval, mean in ends if interval]
    share = replay.taken / replay.offered if named else 0 if best is None else result.shares[replay.names[best]]
    return wrong >= 0.99, wrong >= 0.95, np.mean(held or [1]), share, len(result.changes), result.confidence >= 0.95


def lifted(seed):
    """Three arms, the best 20% above the control, whose rate swings between 2% and 8% over each of two days.

    Gives its lift at the end, whether the interval then held it, and at every look; and for all the traffic, the
    error of the estimate and whether its interval held.
    """
    replay, lifts, held = Replay(3, seed, control="arm-0"), np.array([0, 0.2, -0.1]), []
    phase, gained, base = replay.rng.uniform(0, DAY), 0.0, 0.0
    for step in range(96):
        rate = 0.05 + 0.03 * np.sin(2 * np.pi * (phase + replay.seconds) / DAY)
        counts = replay.run(1800, 1, replay.clicks(rate * (1 + lifts)), most=1800)
        gained, base = gained + rate * counts @ lifts, base + rate * counts.sum()
        if step % 4 == 3:
            facts = replay.model.facts(MIDNIGHT + replay.seconds)
            low, high = facts["lift"]["arm-1"]["interval"] or (-np.inf, np.inf)
            held.append(low <= 0.2 <= high)
    (low, high), whole = facts["overall_lift"]["interval"], gained / base
    error = facts["overall_lift"]["estimate"] - whole
    return facts["lift"]["arm-1"]["estimate"], held[-1], all(held), error, low <= whole <= high
