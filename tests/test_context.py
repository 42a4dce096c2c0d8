"""Contexts, through the Agent."""

import base64
import functools
import math
import random
import runpy
from collections import Counter
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, eventually
from test_pages import fetch, printed_address

from brigand import Agent, InputError

ARMS = ["a", "b", "c"]
BEST = {"phone": "a", "desktop": "b", "tablet": "c"}


class Clock:
    now = 1.8e9

    def __call__(self):
        return self.now


def alone(arms=ARMS, seed=1, **options):
    clock = Clock()
    agent = Agent("x", arms, seed=seed, clock=clock, **options)
    agent.clock = clock
    return agent


def devices(rng):
    device = rng.choices(list(BEST), [5, 3, 2])[0]
    return {"device": device}, BEST[device]


def play(agent, count, visitors=devices, seed=0, reward=None, step=0.01):
    """The share of the last quarter of the visitors that got their best arm, which pays 60% to the others' 30%."""
    rng, right = random.Random(seed), []
    for _ in range(count):
        if hasattr(agent, "clock"):
            agent.clock.now += step
        context, best = visitors(rng)
        decision = agent.choose(context=context)
        right.append(decision.arm == best)
        agent.reward(decision, reward(right[-1], rng) if reward else rng.random() < 0.3 + 0.3 * right[-1])
    return np.mean(right[-count // 4 :])


def likeliest(agent, context, among=None):
    return Counter(agent.choose(among, context).arm for _ in range(25)).most_common(1)[0][0]


def noise(rng):
    return {
        "browser": rng.choice("uvwx"),
        "member": rng.random() < 0.5,
        "age": rng.gauss(40, 9),
        "id": str(rng.random()),
    }


def with_noise(rng):
    context, best = devices(rng)
    return context | noise(rng), best


def test_each_kind_of_visitor_gets_its_best_arm_and_the_result_says_why():
    agent = alone(control="c")
    assert play(agent, 6000, with_noise) > 0.95
    result = agent.result()
    assert list(result.context["features"]) == ["device"]
    assert [(kind["features"], kind["arm"]) for kind in result.context["kinds"]] == [
        ({"device": device}, arm) for device, arm in BEST.items()
    ]
    assert result.context["best_single_arm"] == "a"
    assert result.context["gain"]["estimate"] == pytest.approx(0.15, abs=0.04)
    # Each arm earns about 0.6 from those who are sent to it, but would earn this from everybody.
    for arm, mean in {"a": 0.45, "b": 0.39, "c": 0.36}.items():
        assert result.intervals[arm][0] < mean < result.intervals[arm][1]
        assert result.means[arm] < 0.53
    assert result.shares == pytest.approx({"a": 0.5, "b": 0.3, "c": 0.2}, abs=0.1)
    assert result.lift["a"]["interval"][0] < 0.25 < result.lift["a"]["interval"][1]
    assert result.changes == []


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-30, 0), (-1e30, 0), (1, 1.8e9)])
def test_numbers_need_no_scaling_and_may_matter_in_any_shape(unit, origin):
    def baskets(rng):
        size = rng.lognormvariate(0, 1.5)
        return {"basket": origin + unit * size}, "b" if 0.5 < size < 2 else "a"

    assert play(alone(), 5000, baskets) > 0.85


def test_features_may_matter_only_together():
    def visitors(rng):
        phone, hour = rng.random() < 0.5, rng.uniform(0, 24)
        return {"phone": phone, "hour": hour}, "a" if phone == (hour < 12) else "b"

    assert play(alone(["a", "b"]), 5000, visitors) > 0.85


def test_a_new_kind_of_visitor_starts_from_what_like_kinds_have_shown():
    def visitors(rng):
        context, best = devices(rng)
        return context | {"country": rng.choice("stuvw")}, best

    agent = alone()
    play(agent, 4000, visitors)
    assert {device: likeliest(agent, {"country": "new", "device": device}) for device in BEST} == BEST


@pytest.mark.parametrize(
    "late",
    [
        lambda rng: ({"device": "watch", "hour": 9}, "c"),
        lambda rng: ({"device": None, "hour": 9}, "c"),
        lambda rng: ({"device": "phone"}, "c"),
        lambda rng: ({"device": "phone", "hour": rng.uniform(20, 23)}, "c"),
        lambda rng: ({"device": "phone", "hour": 9, "speed": (speed := rng.random())}, "c" if speed < 0.5 else "a"),
    ],
    ids=["a new value", "a missing category", "a missing number", "a new range", "a new feature"],
)
def test_what_appears_late_is_learned(late):
    def early(rng):
        device = rng.choice(["phone", "desktop"])
        return {"device": device, "hour": rng.uniform(8, 10)}, BEST[device]

    agent = alone()
    play(agent, 5000, early)
    assert play(agent, 10_000, lambda rng: rng.choice([early, late])(rng), seed=1) > 0.88


def test_features_that_mean_nothing_leave_the_choice_to_the_plain_model():
    agent = alone()
    assert play(agent, 6000, lambda rng: (noise(rng), "b")) > 0.97
    rng = random.Random(5)
    decisions = [agent.choose(context=noise(rng)) for _ in range(3)] + [agent.choose()]
    assert len({(decision.arm, decision.probability) for decision in decisions}) == 1
    assert agent.result().context["features"] == {}


def test_a_few_early_failures_of_reliable_arms_do_not_put_the_context_in_charge():
    in_charge = 0
    for seed in range(8):
        agent, rng = alone(seed=seed), random.Random(seed)
        for _ in range(1000):
            decision = agent.choose(context=noise(rng))
            agent.reward(decision, rng.random() < {"a": 0.99, "b": 0.97, "c": 0.95}[decision.arm])
        in_charge += agent._core.model._learner.weight == 1
    assert in_charge <= 1


def test_a_feature_that_moves_all_arms_alike_is_not_said_to_matter():
    agent, rng = alone(), random.Random(0)
    for _ in range(8000):
        decision = agent.choose(context={"member": (member := rng.random() < 0.3)})
        agent.reward(decision, rng.random() < 0.1 + 0.6 * member)
    result = agent.result()
    assert result.context["features"] == {}
    assert result.confidence < 0.9
    assert all(low < 0.28 < high for low, high in result.intervals.values())


def test_a_swing_that_scales_all_rates_is_followed():
    agent, rng = alone(), random.Random(0)
    for step in range(16_000):
        decision = agent.choose(context={"member": (member := rng.random() < 0.3)})
        agent.reward(decision, rng.random() < (0.11 + 0.09 * math.cos(step * math.pi / 16_000)) * (4 if member else 1))
    result = agent.result()
    # Over all the time the mean was 0.21, and now it is 0.04.
    assert max(result.means.values()) < 0.11
    assert result.confidence < 0.99


def test_the_probability_is_the_chance_of_the_draw():
    agent = alone(min_share=0.05)
    play(agent, 300)
    decisions = [agent.choose(context={"device": "tablet"}) for _ in range(20_000)]
    chances = {decision.arm: decision.probability for decision in decisions[-1000:]}
    assert sum(chances.values()) == pytest.approx(1)
    assert 0.05 <= min(chances.values()) < 0.2
    for arm, count in Counter(decision.arm for decision in decisions[1000:]).items():
        assert count / 19_000 == pytest.approx(chances[arm], abs=0.012)


def test_who_may_see_an_arm_does_not_mislead():
    """Members convert far better, and only they may see `c`. The context does not say who is one."""
    agent, rng, late = alone(), random.Random(0), Counter()
    for step in range(20_000):
        member = rng.random() < 0.3
        decision = agent.choose(ARMS if member else ["a", "b"], {"browser": rng.choice("uv")})
        agent.reward(decision, rng.random() < {"a": 0.04, "b": 0.08, "c": 0.03}[decision.arm] * (6 if member else 1))
        late[decision.arm] += step >= 15_000
    assert late["b"] > 4500
    assert agent.result().best_arm == "b"


@pytest.mark.parametrize(
    ("options", "reward"),
    [
        ({"reward": "gaussian"}, lambda right, rng: 1e6 + rng.gauss(right, 1)),
        ({"reward": "gaussian"}, lambda right, rng: (rng.random() < 0.1 + 0.2 * right) * rng.expovariate(0.02)),
        ({"reward": "gaussian", "goal": "minimize"}, lambda right, rng: rng.lognormvariate(5 - right / 2, 0.5)),
        ({"reward_range": (1, 5), "goal": "minimize"}, lambda right, rng: rng.randint(1, 5 - 2 * right)),
    ],
    ids=["far from zero", "revenue", "latency", "ranks"],
)
def test_all_kinds_of_reward(options, reward):
    assert play(alone(**options), 4000, reward=reward) > 0.9


@pytest.mark.parametrize(
    ("options", "value"), [({}, 1), ({"reward": "gaussian", "goal": "minimize"}, 900)], ids=["clicks", "milliseconds"]
)
def test_under_a_window_silence_counts_against_an_arm_in_its_context(options, value):
    agent, rng, due, right = alone(reward_window=60, **options), random.Random(0), {}, []
    for step in range(8000):
        agent.clock.now += 0.1
        context, best = devices(rng)
        decision = agent.choose(context=context)
        right.append(decision.arm == best)
        if rng.random() < 0.1 + 0.3 * right[-1]:
            due.setdefault(step + rng.randrange(1, 400), []).append(decision.token)
        for token in due.pop(step, ()):
            agent.reward(token, value)
    assert np.mean(right[-2000:]) > 0.95
    assert not agent.status().refused


def test_an_arm_that_breaks_is_left_and_taken_up_again_when_it_recovers():
    agent, rng = alone(), random.Random(0)

    def traffic(count, broken=None):
        chosen = []
        for _ in range(count):
            agent.clock.now += 0.2
            context, best = devices(rng)
            decision = agent.choose(context=context)
            agent.reward(decision, decision.arm != broken and rng.random() < (0.99 if decision.arm == best else 0.9))
            chosen.append(decision.arm)
        return chosen

    assert traffic(8000)[-1000:].count("a") > 400
    assert traffic(2000, broken="a").count("a") <= 40
    assert traffic(6000)[-1000:].count("a") > 400
    changes = agent.result().changes
    assert {change["arm"] for change in changes} == {"a"}
    assert changes[0]["after"] < changes[0]["before"]
    assert changes[-1]["after"] > changes[-1]["before"]


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"x": math.nan}, "'x' must be a finite number"),
        ({"x": np.float32("inf")}, "'x' must be a finite number"),
        ({"x": 10**400}, "'x' must be a finite number"),
        ({"x": Decimal("sNaN")}, "'x' must be a finite number"),
        ({"x": [1]}, "'x' must be a string, a boolean, a number or None"),
        ({"x": (1,)}, "'x' must be a string"),
        ({"x": np.ones(2)}, "'x' must be a string"),
        ({"x": b"phone"}, "'x' must be a string"),
        ({"x": "y" * 10_001}, "the limit is 10,000"),
        ({1: "y"}, "name must be a string"),
        ({"x" * 101: 1}, "at most 100 characters"),
        ({str(number): 1 for number in range(101)}, "may have 100 features"),
        ("phone", "must be a dict"),
        ([("x", 1)], "must be a dict"),
    ],
)
def test_a_bad_context_raises_and_changes_nothing(context, message):
    agent, twin = alone(), alone()
    with pytest.raises(InputError, match=message):
        agent.choose(context=context)
    assert play(agent, 200) == play(twin, 200)
    assert agent.result().decisions == twin.result().decisions


def test_too_many_arms_are_refused():
    with pytest.raises(InputError, match="200 arms, not 201"):
        alone([str(number) for number in range(201)]).choose(context={"x": 1})


def test_the_largest_context_fits_in_a_cookie_and_its_token_shows_none_of_it():
    arms = [str(number) for number in range(100)]
    agent = alone(arms)
    context = {f"secret-{number}": 1234.5 for number in range(99)} | {"email": "pat@example.com \ud800"}
    token = agent.choose(arms[:32], context).token
    assert len(token) < 3000
    for skip in range(4):
        readable = base64.urlsafe_b64decode(token[skip:][:2000])
        assert not any(part in readable for part in (b"secret", b"pat@", np.float64(1234.5).tobytes()))
    assert agent.redeem(token, 1) is None


def test_what_was_learned_is_kept_in_a_folder(tmp_path):
    with alone(state=tmp_path / "state") as agent:
        play(agent, 3000)
    with alone(state=tmp_path / "state") as agent:
        assert {device: likeliest(agent, {"device": device}) for device in BEST} == BEST


def test_a_fleet_learns_as_one_through_tokens_restarts_and_steering(server):
    def visitors(rng):
        context, best = devices(rng)
        return {"<id>": f"pat-{rng.random()}", "<device>": f"<{context['device']}>"}, best

    def leaders():
        with Agent("x", server=server.url) as newcomer:
            return {device: likeliest(newcomer, {"<device>": f"<{device}>"}) for device in BEST}

    # Those that decide never see a reward, and the one that rewards never sees a context.
    rng = random.Random(0)
    first, second, till = Agent("x", ARMS, server.url), Agent("x", ARMS, server.url), Agent("other", ["z"], server.url)
    with first, second, till:
        for _ in range(30):
            for agent in [first, second] * 50:
                context, best = visitors(rng)
                decision = agent.choose(context=context)
                till.reward(decision.token, rng.random() < 0.2 + 0.6 * (decision.arm == best))
            for agent in till, first, second:
                agent.flush()
    assert leaders() == BEST

    before = server.admin.status("x")
    server.kill()
    server.start()
    assert leaders() == BEST
    assert server.admin.status("x").context == before.context
    assert not any(b"pat-0." in file.read_bytes() for file in server.data.rglob("*") if file.is_file())

    status = cli("status", "x", "--server", server.admin_file).stdout
    assert "The best arm depends on <device>" in status
    assert "<device> = <phone>" in status
    page = fetch(f"{printed_address(server)}experiment?name=x").text
    assert "&lt;device&gt; = &lt;tablet&gt;" in page
    assert "<device>" not in page

    assert "--winner" in cli("stop", "x", "--server", server.admin_file, status=1).stderr
    cli("arms", "retire", "x", "c", "--server", server.admin_file)
    cli("arms", "add", "x", "d", "--server", server.admin_file)
    with Agent("x", server=server.url) as agent:
        best = BEST | {"tablet": "d"}
        play(
            agent,
            3000,
            lambda rng: ({"<device>": f"<{(device := rng.choice(list(best)))}>"}, best[device]),
            reward=lambda right, rng: rng.random() < 0.2 + 0.6 * right,
        )
        agent.flush()
        assert leaders() == best
        cli("stop", "x", "--winner", "b", "--server", server.admin_file)
        eventually(lambda: agent.status().winner)
        assert agent.choose(context={"<device>": "<phone>"}).probability == 1


def test_the_router_example_finds_a_model_for_each_kind_of_prompt(monkeypatch, capsys):
    random.seed(1)
    monkeypatch.setattr("brigand.Agent", functools.partial(Agent, seed=1, clock=lambda: 0))
    runpy.run_path(str(Path(__file__).parents[1] / "examples/router.py"), run_name="__main__")
    *kinds, last = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in kinds if "'false'" in line} == {"small", "large"}
    assert [line.split()[0] for line in kinds if "'true'" in line].count("coder") >= 2
    assert 0.05 < float(last.split()[2]) < 0.141 < float(last.split()[4]) < 0.3  # The true gain is 0.141.
