"""The mathematics of contexts, and their bytes."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import lapack
from scipy.special import expit
from scipy.stats import multivariate_normal
from threadpoolctl import ThreadpoolController

from brigand import InputError
from brigand.common.live.context.encoding import Encoder, pack
from brigand.common.live.context.learning import regression
from brigand.common.live.context.learning.policy import PolicyConstants
from brigand.common.live.context.learning.sums import Sums
from brigand.common.live.context.live_model import ContextualModel
from brigand.common.live.context.table import MOST_BYTES, NO_ROWS, RewardsByContext
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Decisions, Observations, Rewards
from brigand.common.live.tally import Tally
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable

NOW = 1.8e9


def definition(arms="abc", **options):
    return define("x", Spec(live=True, **options), ArmsTable(list(arms)))


def tally(model, contexts, rng, pays=lambda context, slot, rng: rng.random() < 0.5):
    """Of decisions that are spread evenly."""
    slots = np.array([rng.randrange(len(model.names)) for _ in contexts])
    values = np.array([pays(context, slot, rng) for context, slot in zip(contexts, slots, strict=True)], float)
    times, ones, numbers = np.full(len(slots), NOW), np.ones(len(slots)), np.arange(len(slots))
    conditions = [model.policy(None, context).conditions for context in contexts]
    made, rewards = Decisions(times, slots, ones, numbers, ones), Rewards(times, slots, ones, numbers, times, values)
    return model.tally(Observations(made, rewards, conditions))


def mixed(rng, count):
    return [{"kind": rng.choice("pq"), "x": rng.random(), "y": rng.choice([None, 3, 40])} for _ in range(count)]


def by_kind(context, slot, rng):
    return rng.random() < 0.2 + 0.5 * (slot == "pq".index(context["kind"]))


def trained(count=5000):
    model, rng = ContextualModel(definition()), random.Random(0)
    for _ in range(20):
        model.add(tally(model, mixed(rng, count // 20), rng, by_kind), NOW)
        model.refresh(NOW)
    return model


def test_the_fit_is_the_posterior_of_the_whole_model():
    rng, arms, width = np.random.default_rng(0), 3, 4
    groups, noise = np.array([0, 4, 4, 6]), np.array([0.5, 1.0, 2.0])
    spreads = regression.VarianceComponents(
        np.array([0, 4, 6]), np.array([1.0, 0.3, 0.2]), np.array([0.4, 0.1, 0.6]), noise
    )
    x, chosen, y = np.c_[np.ones(30), rng.normal(size=(30, 3))], np.arange(30) % arms, rng.normal(7, 3, 30)
    sums = Sums.empty(arms, width)
    for arm in range(arms):
        sums.add(arm, x[chosen == arm], np.ones(10), y[chosen == arm], y[chosen == arm] ** 2)
    fit, _ = regression.fit(sums, groups, spreads)

    shared, own = np.diag([1.0, 0.3, 0.3, 0.2]), np.diag([0.4, 0.1, 0.1, 0.6])
    prior = y.var() * (np.kron(np.ones((arms, arms)), shared) + np.kron(np.eye(arms), own))
    design = (np.eye(arms)[chosen][:, :, None] * x[:, None]).reshape(30, -1)
    weighted = design.T / (y.var() * noise[chosen])
    covariance = np.linalg.inv(np.linalg.inv(prior) + weighted @ design)
    weights = (covariance @ weighted @ (y - y.mean())).reshape(arms, width) + y.mean() * np.eye(width)[0]
    assert fit.weights == pytest.approx(weights)
    asked = np.kron(np.eye(arms), x[0])
    assert fit.covariance(np.tile(x[0], (arms, 1))) == pytest.approx(asked @ covariance @ asked.T)

    def log_density(shared, own):
        prior = np.kron(np.ones((arms, arms)), np.diag(shared)) + np.kron(np.eye(arms), np.diag(own))
        covariance = design @ prior @ design.T + np.diag(noise[chosen])
        return multivariate_normal.logpdf((y - y.mean()) / y.std(), cov=covariance)

    only_one, _ = regression.fit(sums, groups, spreads, interacting=[6])
    bayes_factor = log_density(shared.diagonal(), own.diagonal()) - log_density([1, 0.4, 0.4, 0.2], [0.4, 0, 0, 0.6])
    assert fit.log_likelihood - only_one.log_likelihood == pytest.approx(bayes_factor, abs=1e-4)


def test_a_fit_takes_one_blas_thread_and_gives_the_others_back(monkeypatch):
    blas, factorize, during = ThreadpoolController().select(user_api="blas"), lapack.dpotrf, set()

    def watched(*arguments, **options):
        during.update(library.num_threads for library in blas.lib_controllers)
        return factorize(*arguments, **options)

    monkeypatch.setattr(lapack, "dpotrf", watched)
    with blas.limit(limits=2):
        trained(100)
        assert {library.num_threads for library in blas.lib_controllers} == {2}
    assert during == {1}


@pytest.mark.parametrize("tail", [0, 2])
def test_the_quick_policy_follows_its_formula(tail):
    learner, rng = trained(100)._learner, random.Random(1)
    policy, fit, middling = learner.policy(tail), learner.fit, 0
    for context in [*mixed(rng, 30), {}, {"x": 1e50, "kind": "new", "z": 1}]:
        entries = Encoder().entries(context)
        [x] = learner.known.basis.columns(RewardsByContext([pack(entries)], NO_ROWS.rows, {}))
        noisier = x @ learner.known.record.noisiness(fit)
        widths = np.linalg.norm(fit.roots[1:] @ x, axis=1)
        widths += tail * widths**2 / fit.noise[1:]
        widths *= noisier**0.5 if noisier > PolicyConstants.NOISIER else 1
        centres = fit.weights[1:] @ x + PolicyConstants.optimism(fit) * widths
        chance = expit((centres[0] - centres[1]) / np.hypot(*widths) * PolicyConstants.sharpness(fit))
        odds = policy.odds(entries, [1, 2])
        assert odds[0] / sum(odds) == pytest.approx(chance, abs=1e-4)
        middling += 0.05 < chance < 0.95
    assert middling >= 5


def test_deltas_add_up_whatever_the_order_of_arms_and_features():
    rng, server, whole = random.Random(0), ContextualModel(definition()), ContextualModel(definition())
    one, other = ContextualModel(definition("cab")), ContextualModel(definition("bca"))
    contexts = [{"kind": rng.choice("pq"), "size": rng.randrange(3)} for _ in range(600)]
    parts = [
        (one, tally(one, contexts[:300], rng)),
        (other, tally(other, [dict(reversed(c.items())) for c in contexts[300:]], rng)),
    ]
    decoded = [server.decode(model.encode(part)[0]) for model, part in parts]
    for part in decoded:
        server.add(part, NOW)
    whole.add(whole.decode(server.encode(Tally.EMPTY + decoded[0] + decoded[1])[0]), NOW)
    for model in server, whole:
        model.refresh(NOW)
        assert len(model._learner.known.basis.slots) == 3
        assert model._learner.known.sums.counts == pytest.approx(model.totals.pulls, rel=1e-3)
    assert server._learner.fit.weights == pytest.approx(whole._learner.fit.weights)


def test_a_view_replaces_what_an_agent_has_added_and_the_store_keeps_what_is_waiting():
    server, agent, rng = trained(), ContextualModel(definition("cba")), random.Random(1)
    agent.adopt(server.definition)
    store = {}
    for _ in range(43):
        agent.add(part := tally(agent, mixed(rng, 30), rng, by_kind), NOW)
        server.add(server.decode(agent.encode(part)[0]), NOW)
        agent.take_view(server.view(NOW), NOW)
        store = {key: value for key, value in (store | server.take_changes()).items() if value is not None}
    assert not agent._learner.waiting
    assert agent._learner.known.sums.gram == pytest.approx(server._learner.known.sums.gram)

    assert server._learner.waiting
    for records in store, server.records():
        reopened = ContextualModel(server.definition, records=records)._learner
        reopened.refresh(NOW, force=True)
        assert reopened.known.outcomes == 5000 + 43 * 30


def test_endless_values_and_names_take_bounded_room():
    model, rng, outbox, sizes = ContextualModel(definition()), random.Random(0), Tally.EMPTY, []
    for step in range(24):
        # Each step has values and names of its own that are common for a while, and an id that never comes again.
        contexts = [
            {"id": str(rng.random()), "page": f"{step}/{rng.randrange(20)}", f"tag{step}": rng.random()}
            for _ in range(2500)
        ]
        model.add(part := tally(model, contexts, rng), NOW)
        outbox += part
        sizes.append(len(model.view(NOW)))
    assert len(model.encode(outbox)[0]) < 1.1 * MOST_BYTES < 60_000 * 80
    assert max(sizes) < 1_200_000
    assert "tag20" in model._encoder.labels(model._learner.known.basis.slots).values()
    assert len(model._encoder._texts) < 20_000


@given(st.data())
def test_a_damaged_delta_is_refused_or_harmless(data):
    model, rng = ContextualModel(definition()), random.Random(0)
    delta = bytearray(model.encode(tally(model, mixed(rng, 20), rng))[0])
    place = data.draw(st.integers(0, 16 + int.from_bytes(delta[8:16], "little")))
    delta[place : place + data.draw(st.sampled_from([0, 1, 8]))] = data.draw(st.binary(min_size=1, max_size=8))
    try:
        model.add(model.decode(bytes(delta)), NOW)
    except InputError:
        return
    model.refresh(NOW)
    assert sum(model.policy(None, {"kind": "p"}).probabilities) == pytest.approx(1)


def test_a_delta_cannot_claim_rewards_beyond_the_range():
    wide, narrow = ContextualModel(definition(reward_range=(0, 9))), ContextualModel(definition())
    honest, large = (tally(wide, [{"x": 1}], random.Random(0), lambda *_, pay=pay: pay) for pay in (1, 9))
    with pytest.raises(InputError, match="by context is not possible"):
        narrow.decode(wide.encode(type(honest)(**vars(honest) | {"by_context": large.by_context}))[0])


def test_with_no_context_nothing_is_kept_for_one():
    model = ContextualModel(definition())
    model.add(tally(model, [None] * 50, random.Random(0)), NOW)
    model.refresh(NOW)
    plain = LiveModel(model.definition, records=model.records())
    assert model.records().keys() == plain.records().keys()
    assert "context" not in model.facts(NOW)
    # A private name that both classes used would break one of them.
    assert not {name for name in vars(ContextualModel) if name[0] == "_" != name[1]} & {*dir(plain)}
    assert not (vars(model).keys() - vars(plain).keys()) & {*dir(LiveModel)}
