"""Agents with a real server, in threads and in forked processes."""

import gc
import json
import subprocess
import sys
import textwrap
import threading
import weakref
from collections import Counter
from pathlib import Path

from conftest import eventually
from live_traffic import ARMS, play, pulls

from brigand import Agent


def script(source, *arguments):
    Path("script.py").write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, "script.py", *map(str, arguments)], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_forked_workers_with_threads_make_a_million_decisions_and_the_totals_are_exact(server):
    printed = script(
        """
        import json, multiprocessing, sys, threading
        from collections import Counter
        from brigand import Agent

        agent = Agent("x", [f"arm-{n}" for n in range(20)], sys.argv[1], seed=1)

        def decide(count, log):
            for number in range(count):
                decision = agent.choose()
                agent.reward(decision.token if number % 100 == 0 else decision, number % 2)
                log.append(decision.arm)

        def work(results):
            opening, logs = [agent.choose().arm for _ in range(30)], [[] for _ in range(4)]
            threads = [threading.Thread(target=decide, args=(31_250, log)) for log in logs]
            [thread.start() for thread in threads]
            agent.reward(inherited, 1)
            [thread.join() for thread in threads]
            results.put((opening, Counter(sum(logs, []))))

        before = []
        decide(100, before)
        inherited = agent.choose()
        forking = multiprocessing.get_context("fork")
        results = forking.Queue()
        workers = [forking.Process(target=work, args=(results,)) for _ in range(8)]
        [worker.start() for worker in workers]
        agent.reward(inherited, 1)
        openings, counts = zip(*[results.get() for _ in workers])
        [worker.join() for worker in workers]
        assert len(set(map(tuple, openings))) == 8
        print(json.dumps(sum(counts, Counter([*before, inherited.arm]))))
        """,
        server.agent_file,
    )
    status = server.admin.status("x")
    assert Counter(status.pulls) == json.loads(printed)
    assert (sum(status.pulls.values()), sum(status.rewards.values())) == (1_000_101, 500_051)
    assert status.refused == {"duplicate": 8}


def test_forks_in_the_midst_of_syncing_leave_every_child_able_to_sync(server):
    script(
        """
        import os, subprocess, sys, threading, warnings
        from brigand import Agent

        warnings.simplefilter("ignore", DeprecationWarning)
        agent, done = Agent("x", ["a", "b"], sys.argv[1]), threading.Event()

        def keep_calling():
            while not done.is_set():
                agent.flush()

        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(60):
            agent.reward(agent.choose(), 0)
            if not (child := os.fork()):
                agent.reward(agent.choose(), 1)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            subprocess.run("true", preexec_fn=lambda: None)
        done.set()
        assert "grpc" not in sys.modules
        """,
        server.agent_file,
    )
    status = server.admin.status("x")
    assert (sum(status.pulls.values()), sum(status.rewards.values())) == (120, 60)


def test_a_childs_threads_may_outlast_its_target(server):
    script(
        """
        import multiprocessing, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from brigand import Agent

        agents, pool = [Agent(name, ["a"], sys.argv[1]) for name in "xy"], ThreadPoolExecutor()

        def decide(agents):
            for agent in agents:
                agent.reward(agent.choose(), 1)

        def work():
            pool.submit(decide, agents[:1]).result()
            threading.Timer(0.5, decide, [agents]).start()

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        agents[0].flush(float("inf"))
        """,
        server.agent_file,
    )
    assert (pulls(server, "x"), pulls(server, "y")) == ({"a": 2}, {"a": 1})


def test_many_agents_share_a_thread_and_one_that_is_dropped_flushes_and_frees_it(server):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("brigand")} - of_other_tests

    of_other_tests = set(threading.enumerate())
    agents = [Agent(f"x{number}", ARMS, server.url) for number in range(20)]
    assert len(threads()) == 1
    for agent in agents:
        play(agent, 3)
    core = weakref.ref(agent._core)
    del agent, agents
    eventually(lambda: not threads())
    assert [entry.pulls for entry in server.admin.experiments()] == [3] * 20
    gc.collect()
    assert core() is None
