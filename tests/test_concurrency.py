"""An agent makes as many calls at once as it was asked to, even where the server would lease it more."""

import threading
import time

import brigand


def test_an_agent_in_rounds_makes_no_more_calls_at_once_than_its_concurrency(server):
    together, going, counts = threading.Barrier(3, timeout=30), set(), []

    def call(arm, pull):
        going.add(pull.index)
        together.wait()
        time.sleep(0.05)  # A fourth call has time to show itself.
        counts.append(len(going))
        going.remove(pull.index)
        return 1

    # Among so few pulls the paper's algorithm asks for six or more at a time.
    server.admin.create("x", arms=["a", "b"], agents=1, horizon=12, algorithm="paper")
    brigand.Worker("x", server.url, call, 3).run()
    assert (len(counts), max(counts)) == (12, 3)
