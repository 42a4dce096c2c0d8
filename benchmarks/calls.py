"""How fast real calls are leased and stored."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import brigand
from benchmarks.harness import table


def uneven_call(arm, pull):
    """20 ms, or for 2% of calls a second."""
    time.sleep(1 if random.Random(pull.index).random() < 0.02 else 0.02)
    return random.random() < 0.5


class Stopwatch:
    """From the first call that a run stores, to its end. Agents take their start-up before that."""

    def __init__(self):
        self.first = self.last = None

    def serving(self, server): ...

    def starting(self, definition, number, of): ...

    def news(self, news):
        self.last = time.perf_counter(), news.spent
        self.first = self.first or (self.last if news.spent else None)


def calls_a_second(function, budget, concurrency):
    with tempfile.TemporaryDirectory() as folder:
        options = {"arms": list(map(str, range(50))), "agents": 4, "concurrency": concurrency, "budget": budget}
        brigand.run(reward_fn=function, folder=folder, observer=(watch := Stopwatch()), **options)
    return (watch.last[1] - watch.first[1]) / (watch.last[0] - watch.first[0])


def speeds():
    calls, started = 6_000, time.perf_counter()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(uneven_call, [""] * calls, [brigand.Pull("", {}, index) for index in range(calls)]))
    pools = calls / (time.perf_counter() - started)
    ours = calls_a_second(uneven_call, calls, 8)
    yield "20 ms, and 2% of them 1 s; 32 slots", ours, f"{pools / ours:.2f} times a thread pool's time"
    for budget in (100_000, 1_000_000):
        yield f"no time; {budget:,} calls", calls_a_second(lambda arm: random.random() < 0.5, budget, 1), ""


def figures():
    table("Real calls, 4 agents", ["Calls take", "Stored a second", "Beside a thread pool"], speeds())
