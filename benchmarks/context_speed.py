"""`choose(context=...)` and `reward()` on a connected Agent, from a cold start, with learning and syncing included."""

import itertools
import random
import time

import numpy as np

from benchmarks.harness import brigand_server, seconds, table
from brigand import Agent

ARMS = [f"arm-{number}" for number in range(10)]
DECISIONS, PEER_SECONDS = 100_000, 2.0
NAMES = (f"bench-{number}" for number in itertools.count())


def categories():
    values = [random.randrange(count) for count in (3, 4, 5)]
    return {name: f"{name}-{value}" for name, value in zip("abc", values, strict=True)}, ARMS[values[0] * 2 + values[1]]


def numbers():
    context = {f"x{number}": random.gauss(0, 1) for number in range(16)}
    return context, ARMS[int(np.argmax(list(context.values())[: len(ARMS)]))]


def visits(visitor):
    """A context, and the reward of its best arm and of any other."""
    drawn = ((*visitor(), random.random()) for _ in range(DECISIONS))
    return [(context, best, float(luck < 0.5), float(luck < 0.2)) for context, best, luck in drawn]


def brigand_us(url, visits, passes=1):
    """The median of three new experiments. Each ends with a flush, so that no work is left out."""

    def play(agent):
        for context, best, right, wrong in itertools.chain(*[visits] * passes):
            decision = agent.choose(context=context)
            agent.reward(decision, right if decision.arm == best else wrong)
        agent.flush()

    times = []
    for _ in range(3):
        with Agent(next(NAMES), ARMS, url) as agent:
            times.append(seconds(lambda agent=agent: play(agent)))
    return 1e6 * float(np.median(times)) / len(visits) / passes


def vowpal_wabbit(visits):
    from vowpalwabbit import Workspace

    workspace, actions = Workspace("--cb_explore_adf -q UA --squarecb --quiet"), [f"|A {arm}" for arm in ARMS]
    for context, best, right, wrong in visits:
        features = (f"{name}={x}" if isinstance(x, str) else f"{name}:{x:.4f}" for name, x in context.items())
        lines = ["shared |U " + " ".join(features), *actions]
        chances = workspace.predict(lines)
        [arm] = random.choices(range(len(ARMS)), chances)
        lines[arm + 1] = f"0:{-(right if ARMS[arm] == best else wrong)}:{chances[arm]} {actions[arm]}"
        workspace.learn(lines)
        yield


def mabwiser(visits):
    """It takes only numbers, so categories are turned into indicators, and that is not timed."""
    from mabwiser.mab import MAB, LearningPolicy
    from sklearn.feature_extraction import DictVectorizer

    rows = DictVectorizer(sparse=False).fit_transform([context for context, *_ in visits])
    bandit = MAB(ARMS, LearningPolicy.LinUCB())
    bandit.fit(ARMS, [0] * len(ARMS), rows[: len(ARMS)])
    for row, (_, best, right, wrong) in zip(rows[:, None], visits, strict=True):
        arm = bandit.predict(row)
        bandit.partial_fit([arm], [right if arm == best else wrong], row)
        yield


def peer_us(decisions):
    next(decisions)
    started, done = time.perf_counter(), 0
    for _ in decisions:
        done += 1
        if not done % 100 and time.perf_counter() - started > PEER_SECONDS:
            break
    return 1e6 * (time.perf_counter() - started) / done


def rows(url):
    for name, visitor, passes in (
        ("3 categories", categories, 1),
        ("3 categories", categories, 10),
        ("16 numbers", numbers, 1),
    ):
        played = visits(visitor)
        ours, theirs = brigand_us(url, played, passes), [peer_us(peer(played)) for peer in (vowpal_wabbit, mabwiser)]
        yield name, passes * DECISIONS, ours, *theirs, f"**{ours / min(theirs):.3f}×**"


def figures():
    with brigand_server() as (data, _):
        header = ["Context", "Decisions", "brigand", "Vowpal Wabbit", "MABWiser", "brigand ÷ faster peer"]
        table(f"µs for choose and reward with a context, {len(ARMS)} arms", header, rows(data / "agent.url"))
