"""`choose()` and `reward()` on a connected Agent, from a cold start, with refreshing and syncing included."""

import itertools
import random
import threading
import time

import numpy as np

from benchmarks import peers
from benchmarks.harness import brigand_server, fresh_arms, redis_server, seconds, table
from brigand import Agent

DECISIONS = 1_000_000
PEER_SECONDS = 1.0
NAMES = (f"bench-{number}" for number in itertools.count())


def saturated(agent, rates, decisions):
    for luck in decisions:
        decision = agent.choose()
        agent.reward(decision, luck < rates[decision.arm])


def gaussian(agent, rates, decisions):
    for luck in decisions:
        decision = agent.choose()
        agent.reward(decision, luck + rates[decision.arm])


def repeated_among(agent, rates, decisions):
    among = list(rates)[:10]
    for luck in decisions:
        decision = agent.choose(among)
        agent.reward(decision, luck < rates[decision.arm])


def by_token(agent, rates, decisions):
    for luck in decisions:
        decision = agent.choose()
        agent.reward(decision.token, luck < rates[decision.arm])


def new_among(lists):
    def loop(agent, rates, decisions):
        for luck, among in zip(decisions, lists, strict=True):
            decision = agent.choose(among)
            agent.reward(decision, luck < rates[decision.arm])

    return loop


def eight_threads(agent, rates, decisions):
    threads = [threading.Thread(target=saturated, args=(agent, rates, decisions[part::8])) for part in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def agent_us(url, rates, loop=saturated, count=DECISIONS, **options):
    """The median of three new experiments. Each ends with a flush, so that no work is left out."""
    decisions, times = [random.random() for _ in range(count)], []
    for _ in range(3):
        with Agent(next(NAMES), rates, url, state=url.parent, **options) as agent:
            times.append(seconds(lambda agent=agent: (loop(agent, rates, decisions), agent.flush())))
            assert not agent.status().refused
    return 1e6 * float(np.median(times)) / count


def peer_us(peer, rates):
    rates, started, done = list(rates.values()), time.perf_counter(), 0
    while time.perf_counter() - started < PEER_SECONDS:
        for _ in range(50):
            arm = peer.choose()
            peer.reward(arm, random.random() < rates[arm])
        done += 50
    return 1e6 * (time.perf_counter() - started) / done


def against_peers(url, redis):
    for arms in (10, 100, 1000):
        rates = fresh_arms(arms)
        kinds = (peers.NumpyLoop, peers.River, peers.VowpalWabbit, peers.Mabwiser)
        rivals = [kind(arms) for kind in kinds] + [peers.RedisEachTime(arms, redis)]
        theirs = [peer_us(peer, rates) for peer in rivals] + [peer_us(peers.RedisBatched(arms, redis, 1000), rates)]
        ours, short = agent_us(url, rates), agent_us(url, rates, count=DECISIONS // 10)
        yield arms, ours, *theirs, f"**{min(theirs) / ours:.1f}×**", f"{min(theirs) / short:.1f}×"


def variations(url, redis):
    for arms in (10, 1000):
        rates = fresh_arms(arms)
        plain = agent_us(url, rates)
        others = [
            agent_us(url, rates, gaussian, reward="gaussian"),
            agent_us(url, rates, reward_window=1800),
            agent_us(url, rates, repeated_among),
            agent_us(url, rates, eight_threads),
        ]
        lists = [random.sample(list(rates), min(arms - 2, 10)) for _ in range(10_000)]
        unseen = agent_us(url, rates, new_among(lists), len(lists))
        token, rival = agent_us(url, rates, by_token, DECISIONS // 4), peer_us(peers.NumpyLoop(arms), rates)
        yield arms, *(f"{other / plain:.2f}×" for other in others), unseen, token, f"{token / rival:.2f}×"


def tail(url, redis):
    """In a loop that leaves the sync thread no time, and at a pace that does."""
    round_trip = 1e6 * float(np.median([seconds(redis.ping) for _ in range(5000)]))
    for pace, count in ((0, DECISIONS), (2_000, 20_000)):
        rates, times = fresh_arms(10_000), []
        with Agent(next(NAMES), rates, url, state=url.parent) as agent:
            agent.flush()
            began = time.perf_counter()
            for step in range(count):
                if pace:
                    time.sleep(max(began + step / pace - time.perf_counter(), 0))
                started = time.perf_counter()
                decision = agent.choose()
                times.append(time.perf_counter() - started)
                agent.reward(decision, random.random() < rates[decision.arm])
        rare, rarer, longest = 1e6 * np.percentile(times, [99.9, 99.99, 100])
        yield f"{pace:,}" if pace else "Flat out", rare, rarer, longest, round_trip, f"{rare / round_trip:.2f}×"


def paced_cpu_ms(decide, duration=20):
    """CPU time of all this process's threads, for each second of 200 decisions."""
    started, used = time.perf_counter(), time.process_time()
    for step in range(200 * duration):
        time.sleep(max(started + step / 200 - time.perf_counter(), 0))
        decide()
    return 1000 * (time.process_time() - used) / duration


def paced(url):
    rates, peer = fresh_arms(1000), peers.NumpyLoop(1000)
    by_number = list(rates.values())
    theirs = paced_cpu_ms(lambda: peer.reward(arm := peer.choose(), random.random() < by_number[arm]))
    with Agent(next(NAMES), rates, url, state=url.parent) as agent:
        ours = [paced_cpu_ms(lambda: saturated(agent, rates, [random.random()])) for _ in range(2)]
    yield *ours, theirs, f"{ours[0] / theirs:.2f}×, then {ours[1] / theirs:.2f}×"


def figures():
    with brigand_server() as (data, _), redis_server() as redis:
        url = data / "agent.url"
        rivals = ["NumPy loop", "river", "Vowpal Wabbit", "MABWiser", "Redis", "Redis, batched"]
        header = ["Arms", "brigand", *rivals, "Fastest peer ÷ brigand", "Over the first 100,000"]
        table("µs for choose and reward", header, against_peers(url, redis))
        header = ["Arms", "Gaussian", "Window", "Repeated among", "8 threads", "New among, µs", "By token, µs"]
        header += ["Token ÷ NumPy loop"]
        table("Variations, against the plain cost", header, variations(url, redis))
        header = ["Decisions a second", "99.9th percentile", "99.99th", "Longest", "Redis round trip", "99.9th ÷ Redis"]
        table("µs for choose, 10,000 arms", header, tail(url, redis))
        header = ["brigand, first 20 s", "Next 20 s", "NumPy loop", "Ratio"]
        table("CPU ms a second at 200 decisions a second, 1,000 arms", header, paced(url))
