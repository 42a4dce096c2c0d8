"""The statistics of live traffic, driven through the live model's own interface on a simulated clock."""

import itertools
import json

import numpy as np
import pytest
from traffic import cases
from traffic.replay import DAY, HOUR, MIDNIGHT, Replay

from brigand import InputError
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Decisions, Observations, Rewards
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import pack_counts, pack_rows
from brigand.proto.experiment_pb2 import Definition


def show(model, now, views, clicks):
    slots = np.arange(len(views)).repeat(views)
    values = np.concatenate([np.arange(seen) < clicked for seen, clicked in zip(views, clicks, strict=True)])
    when, ones, plain = np.full(len(slots), MIDNIGHT + now), np.ones(len(slots)), np.zeros(len(slots), int)
    seen = Observations(
        Decisions(when, slots, ones, plain, ones), Rewards(when, slots, ones, plain, when, 1.0 * values)
    )
    model.add(model.decode(model.encode(model.tally(seen))[0]), MIDNIGHT + now)


def test_an_arm_gains_nothing_from_having_had_the_traffic_at_the_peak():
    model = Replay(2, 0).model
    show(model, 0, [9000, 1000], [900, 120])
    show(model, 6 * HOUR, [1000, 9000], [20, 216])
    assert model.totals.means[0] > 2 * model.totals.means[1]
    assert model.estimator()().leader == 1


def test_what_old_traffic_showed_is_kept_and_stored():
    model = Replay(2, 0).model
    show(model, 0, [5000, 5000], [250, 500])
    show(model, DAY, [50, 50], [4, 3])
    again = LiveModel(model.definition, records={key: value for key, value in model.take_changes().items() if value})
    assert again.policy(None).probabilities[1] > 0.99
    assert again.totals.total.tolist() == [254, 503]


def settled(rates=(0.99, 0.97, 0.95), seed=0, **options):
    replay = Replay(len(rates), seed, **options)
    replay.run(4 * HOUR, 5, replay.clicks(rates), most=2000)
    return replay


@pytest.mark.parametrize("among", [None, [0, 1]])
def test_a_leader_that_breaks_is_left_at_once_and_gets_its_traffic_back(among):
    replay = Replay(3, 1)

    def share_of_the_first(rate, steps, calls):
        traffic = among, calls, replay.clicks([rate, 0.97, 0.95])
        return np.concatenate([replay.step(calls / 5, traffic)[0] for _ in range(steps)]) == 0

    share_of_the_first(0.99, 50, 20)
    assert share_of_the_first(0.99, 50, 1000)[-1000:].mean() > 0.95
    broke_at = MIDNIGHT + replay.seconds
    assert share_of_the_first(0, 60, 5).sum() <= 20
    assert share_of_the_first(0, 40, 1000).mean() < 0.02
    during = replay.result()
    assert (during.best_arm, during.means["arm-0"] < 0.05, during.confidence < 0.99) == ("arm-1", True, True)
    assert share_of_the_first(0.99, 60, 100)[-500:].mean() > 0.5

    fall, rise = replay.result().changes
    assert (fall["arm"], rise["arm"]) == ("arm-0", "arm-0")
    assert fall["time"] == pytest.approx(broke_at, abs=60)
    assert [fall["before"], rise["before"], rise["after"]] == pytest.approx([0.99, 0, 0.99], abs=0.03)
    assert fall["after"] < 0.1


def test_a_neglected_arm_that_becomes_the_best_is_found():
    replay = settled([0.35, 0.3, 0.15])
    replay.run(5 * HOUR, 5, replay.clicks([0.35, 0.3, 0.6]), most=500)
    result = replay.result()
    assert result.shares["arm-2"] > 0.95
    assert [change["arm"] for change in result.changes] == ["arm-2"]


def test_a_leader_that_fades_slowly_is_left():
    replay, lost = settled(), 0.0
    for rate in np.linspace(0.99, 0.8, 36):
        rates = np.array([rate, 0.97, 0.95])
        lost += replay.run(600, 5, replay.clicks(rates), most=500) @ (rates.max() - rates)
    assert lost < 500, "staying would lose 8,000"
    assert replay.result().best_arm == "arm-1"


def test_arms_that_never_change_cost_little_and_show_no_change():
    replay, rates = Replay(5, 0), np.array([0.02, 0.025, 0.03, 0.035, 0.06])
    assert replay.run(DAY, 5, replay.clicks(rates), most=2000) @ (0.06 - rates) < 400
    result = replay.result()
    assert (result.best_arm, result.changes, replay.model.winner_now(MIDNIGHT + DAY)) == ("arm-4", [], 4)


@pytest.mark.parametrize("name", [name for name in cases.CASES if name != "swing_in_a_window"])
def test_it_is_not_sure_of_a_wrong_arm_and_its_intervals_hold(name):
    wrong, _, held, *_ = cases.judged(cases.CASES[name], seed=0)
    assert not wrong
    assert held >= 0.65, "one arm of three may be unlucky throughout"


@pytest.mark.slow
def test_equal_arms_that_swing_within_a_long_window_have_no_winner():
    assert not any(cases.judged(cases.swing_in_a_window, seed)[1] for seed in range(3))


@pytest.mark.parametrize("case", [cases.forced, cases.desktops, cases.row, cases.hanging])
def test_the_best_arm_gets_the_traffic_that_it_may_have(case):
    assert cases.judged(case, seed=1)[3] > 0.9


@pytest.mark.parametrize("seed", [13, 56])
def test_an_arm_that_has_all_the_traffic_while_all_rates_rise_is_no_winner(seed):
    looks = itertools.islice(cases.swing_of_two(seed), 7)
    assert max(replay.result().confidence for replay, _ in looks) < 0.95


@pytest.mark.parametrize(("case", "seed"), [(cases.forced, 15), (cases.desktops, 5)])
def test_a_change_of_visitors_is_not_listed_as_a_change_of_an_arm(case, seed):
    *_, (replay, _, _) = case(seed)
    assert replay.result().changes == []


def test_groups_that_seldom_meet_are_ranked_by_those_meetings():
    *_, (replay, _, _) = cases.two_markets(2)
    assert replay.result().p_best["arm-40"] > 0.7


def test_among_very_many_arms_the_best_of_a_richer_market_is_no_winner():
    assert max(replay.result().p_best["arm-0"] for replay, _, _ in cases.two_markets(1, each=150)) < 0.8


def test_an_arm_is_not_given_up_before_it_has_had_its_rare_large_reward():
    ends = [list(cases.rare_baskets(seed))[-1][0] for seed in range(6)]
    assert min(replay.model.decisions[1] for replay in ends) > 600


def test_an_arm_that_has_had_no_sale_yet_may_have_larger_ones():
    assert max(replay.result().p_best["arm-0"] for replay, _ in cases.rare_baskets(107)) < 0.95


def test_among_many_steady_arms_luck_does_not_pass_for_a_fall_of_all():
    replay, rates = Replay(1000, 0), np.linspace(0.05, 0.3, 1000)
    replay.run(60, 1000, replay.clicks(rates), most=10_000)
    assert np.nanmean(replay.model.estimator()().means) == pytest.approx(rates.mean(), abs=0.02)


def test_among_thousands_of_arms_each_is_suspected_of_change_in_its_turn():
    model, views, suspected = Replay(2000, 0).model, np.full(2000, 200), np.zeros(2000, bool)
    views[0] = 20_000
    show(model, 0, views, np.where(views > 200, 12_000, 0))
    for minute in range(1, 60):
        show(model, 60 * minute, [20_000], [12_000])
        model.refresh(MIDNIGHT + 60 * minute)
        suspected |= model.policy(None).probabilities > 1e-8
    assert suspected.mean() > 0.95


def test_one_wild_call_moves_no_other_arm():
    *_, (replay, _) = cases.outlier(0)
    result = replay.result()
    assert result.means["arm-1"] == pytest.approx(120, rel=0.15)
    assert result.changes == []


def test_intervals_allow_for_rewards_that_are_still_to_come():
    replay, _ = list(itertools.islice(cases.late(0), 3))[-1]
    result = replay.result()
    assert result.means["arm-0"] < 0.05 < 0.059 < result.intervals["arm-0"][1]
    assert "still coming" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "reward"),
    [
        ({"goal": "minimize"}, 0.9),
        ({"goal": "minimize", "reward": "gaussian"}, 800),
        ({"reward": "gaussian"}, -800),
        ({"reward_range": (-5, 0)}, -4),
    ],
)
def test_silence_is_never_the_best_outcome(options, reward):
    replay = Replay(2, 0, reward_window=10, **options)
    replay.run(120, 5, lambda arms: np.where(arms, reward * replay.rng.uniform(0.9, 1, len(arms)), np.nan), most=10)
    assert replay.result().shares["arm-1"] > 0.9


@pytest.mark.parametrize(("unit", "offset"), [(1e-160, 0), (1e-250, 0), (1e90, 0), (1, 1e9)])
def test_gaussian_rewards_of_any_size_give_the_same_answer(unit, offset):
    replay, means = Replay(3, 0, reward="gaussian"), np.array([1.0, 2.0, 1.5])
    counts = replay.run(600, 5, lambda arms: offset + unit * replay.rng.normal(means[arms]))
    result = replay.result()
    assert counts[1] > 2600
    assert [(end - offset) / unit for end in result.interval] == pytest.approx([1.96, 2.04], abs=0.1)


def test_a_control_keeps_its_share_and_lift_survives_a_swing():
    estimates, held, *_ = np.transpose([cases.lifted(seed) for seed in range(4)])
    assert estimates.mean() == pytest.approx(0.2, abs=0.06)
    assert held.all()
    assert settled([0.1, 0.5], control="arm-0").result().shares["arm-0"] == pytest.approx(0.05, abs=0.005)


def test_lift_compares_the_same_visitors():
    replay = Replay(2, 0, control="arm-0")
    for _ in range(60):
        replay.step(60, ([0], 500, replay.clicks([0.6, 0])), (None, 2000, replay.clicks([0.2, 0.3])))
    lift = replay.result().lift["arm-1"]
    assert lift["interval"][0] < 0.5 < lift["interval"][1] < lift["interval"][0] + 0.35


def test_a_family_does_not_hold_an_arm_to_what_it_was_before_it_changed():
    replay = Replay(3, 0)
    replay.model.definition.prior.means[:], replay.model.definition.prior.variances[:] = [0.5, 0.4, 0.2], [1e-4] * 3
    replay.model = LiveModel(replay.model.definition)
    assert replay.run(HOUR, 5, replay.clicks([0.5, 0.4, 0.2]), most=1000)[0] > 17_000
    assert replay.run(120, 5, replay.clicks([0, 0.4, 0.2]), most=10)[0] < 60
    assert replay.result().means["arm-0"] < 0.1
    replay.run(5 * HOUR, 5, replay.clicks([0, 0.4, 0.8]), most=500)
    result = replay.result()
    assert (result.best_arm, result.shares["arm-2"] > 0.95) == ("arm-2", True)
    assert [change["arm"] for change in result.changes] == ["arm-0", "arm-2"]


def with_history(rates, trials=100_000):
    replay, pulls = Replay(len(rates), 0), np.full(len(rates), float(trials))
    definition = replay.model.definition
    definition.history.CopyFrom(pack_counts(np.arange(len(rates)), Evidence(pulls, pulls * rates, 0 * pulls)))
    replay.model = LiveModel(definition)
    return replay


def test_history_is_followed_at_first_and_outvoted_if_wrong():
    right, wrong = with_history([0.1, 0.2, 0.1]), with_history([0.1, 0.2, 0.1])
    assert right.model.policy(None).probabilities[1] > 0.7
    assert right.run(600, 5, right.clicks([0.1, 0.2, 0.1]))[1] > 2700
    wrong.run(1200, 5, wrong.clicks([0.1, 0.2, 0.35]))
    assert wrong.result().shares["arm-2"] > 0.9
    assert sum(wrong.result().pulls.values()) == 6000


@pytest.mark.parametrize("options", [{}, {"reward_window": 600, "control": "arm-1"}])
def test_a_restart_and_a_view_keep_what_was_learned(options):
    replay, stored = Replay(3, 0, **options), {}
    for _ in range(100):
        replay.step(25, (None, 300, replay.clicks([0.1, 0.3, 0.2])), ([0, 2], 50, replay.clicks([0.1, 0.3, 0.2])))
        stored |= replay.model.take_changes()
    before, definition = replay.result(), replay.model.definition
    replay.model = LiveModel(definition, records={key: value for key, value in stored.items() if value})
    after = replay.result()
    assert (after.pulls, after.rewards, after.decisions) == (before.pulls, before.rewards, before.decisions)
    assert after.means == pytest.approx(before.means, abs=0.005)
    assert after.p_best == pytest.approx(before.p_best, abs=0.005)

    reordered = Definition(arms=definition.arms[::-1], settings=definition.settings)
    agent = LiveModel(reordered)
    agent.adopt(definition)
    agent.take_view(replay.model.view(MIDNIGHT + replay.seconds), MIDNIGHT + replay.seconds)
    policy = agent.policy(None)
    shares = dict(zip(agent.names[policy.slots], policy.probabilities, strict=True))
    assert shares == pytest.approx(after.shares, abs=0.02)


def test_an_agent_sees_a_change_for_itself_after_a_view():
    replay = Replay(3, 0)
    replay.run(HOUR, 5, replay.clicks([0.9, 0.5, 0.2]), most=1000)
    view, now = replay.model.view(MIDNIGHT + replay.seconds), MIDNIGHT + replay.seconds
    replay.model = LiveModel(replay.model.definition)
    replay.model.take_view(view, now)
    assert replay.run(120, 5, replay.clicks([0, 0.5, 0.2]), most=10)[0] < 60
    assert replay.result().changes[-1]["arm"] == "arm-0"


def test_its_size_does_not_grow_with_time():
    replay, sizes = Replay(4, 0), []
    for _ in range(3):
        for _ in range(300):
            replay.step(HOUR * 10 ** len(sizes), (None, 40, replay.clicks([0.2, 0.2, 0.2, 0.2])))
        sizes.append(len(replay.model.records()["model"]))
    assert max(sizes) < 1.5 * sizes[0] < 80_000


def test_format_1_is_read_whole_and_then_replaced():
    def table(decisions, clicks):
        return pack_rows([decisions, decisions, clicks, np.zeros(2)])

    old = {
        "past": table([9000, 1000], [900, 150]),
        "archive": pack_rows([[1800, 1000], [180, 150], [0, 0]]),
        f"bucket/{int(MIDNIGHT // 600)}": table([10, 20], [1, 2]),
    }
    model = LiveModel(Replay(2, 0).model.definition, records=old)
    stored = old | model.take_changes()
    assert [key for key, value in stored.items() if value] == ["model"]
    for each in (model, LiveModel(model.definition, records={"model": stored["model"]})):
        assert (each.totals.pulls.tolist(), each.totals.total.tolist()) == ([9010, 1020], [901, 152])
        assert each.estimator()().means == pytest.approx([0.1, 0.149], abs=0.003)


def test_a_damaged_delta_is_refused_or_does_no_harm():
    replay, rng, tallies = Replay(3, 0, reward_window=60), np.random.default_rng(0), []
    replay.model.add = lambda tally, _: tallies.append(tally)
    replay.step(2, (None, 20, replay.clicks([0.5] * 3)), ([0, 1], 20, replay.clicks([0.5] * 3)))
    words = np.frombuffer(replay.model.encode(tallies[0])[0], "<f8")
    refused = 0
    for _ in range(200):
        damaged, model = words.copy(), LiveModel(replay.model.definition)
        damaged[rng.integers(len(words))] = rng.choice([np.nan, np.inf, -1, -20, 0, 0.5, 2, 7, 1e11, 1e300])
        try:
            model.add(model.decode(damaged.tobytes()), MIDNIGHT + 2)
        except InputError:
            refused += 1
        else:
            model.view(MIDNIGHT + 2)
            assert model.policy(None).probabilities.sum() == pytest.approx(1)
    assert 100 < refused < 200


def test_an_arm_that_always_works_is_soon_the_clear_winner_over_arms_that_never_do():
    replay = Replay(3, 0)
    replay.run(100, 5, replay.clicks([0, 1, 0]))
    assert replay.result().p_best["arm-1"] > 0.95


def test_reading_the_result_does_not_keep_old_policies_in_use():
    replay = settled()
    replay.model.refresh(MIDNIGHT + replay.seconds)
    replay.step(2, (None, 20, replay.clicks([0, 1, 1])))
    assert replay.result().shares["arm-0"] < 0.1
    assert replay.model.refresh(MIDNIGHT + replay.seconds)
    assert not replay.model.refresh(MIDNIGHT + replay.seconds)


@pytest.mark.parametrize("seed", range(24))
def test_odd_traffic_always_gives_proper_chances_and_a_proper_result(seed):
    rng = np.random.default_rng(seed)
    arms, gaussian = int(rng.choice([1, 2, 3, 7, 70, 300])), seed % 2
    options = {"goal": rng.choice(["maximize", "minimize"]), "reward_window": rng.choice([0, 0, 5, 3600])}
    options |= {"reward": "gaussian"} if gaussian else {"reward_range": (-3, 5)}
    replay = Replay(arms, seed, **options, **({"control": "arm-0"} if rng.random() < 0.3 else {}))
    levels = [0, 0, 1, -1, 1e-160, 1e9, 1e100, -1e100] if gaussian else [-3, 0, 5, 5]
    for _ in range(5):
        values, wobble = rng.choice(levels, arms), rng.choice([0, 0.5])
        among = None if rng.random() < 0.5 else rng.permutation(arms)[: rng.integers(1, arms + 1)].tolist()

        def outcome(chosen, values=values, wobble=wobble):
            return values[chosen] * (1 - wobble * rng.random(len(chosen))) * rng.choice([1, 1, 1, np.nan], len(chosen))

        for _ in range(6):
            replay.step(rng.choice([0, 1, 100, 1e6]), (among, rng.choice([1, 3, 300]), outcome))
            chances = replay.model.policy(None).probabilities
            assert chances.min() >= 0
            assert chances.sum() == pytest.approx(1)
        result = json.loads(json.dumps(replay.result(details=True), allow_nan=False))
        if result["best_arm"]:
            assert sum(result["p_best"].values()) == pytest.approx(1)
            assert min(result["p_best"].values()) >= 0
            assert result["interval"][0] <= result["means"][result["best_arm"]] <= result["interval"][1]


def test_a_swing_of_all_arms_is_no_change_and_costs_little():
    replay, lost = Replay(4, 0), 0.0
    for step in range(144):
        rates = np.array([0.7, 0.8, 1.0, 1.3]) * (0.05 + 0.04 * np.sin(2 * np.pi * step / 144))
        lost += replay.run(600, 5, replay.clicks(rates), most=1000) @ (rates.max() - rates)
    assert (replay.result().changes, lost < 300) == ([], True)
