"""The prior service as users meet it: through real servers, agents and commands."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, cli_json, eventually, free_port

import brigand
from brigand.common.errors import AccessError, NotFoundError
from brigand.common.rpc import methods
from brigand.common.stats.packing import pack_rows
from brigand.lab.home import open_families
from brigand.proto.families_pb2 import Delivery, Task

SMALL = ("--agents", 2, "--horizon", 300, "--seed", 1)


@pytest.fixture
def past():
    rows = [f"{task},{arm},{wins + task},1000\n" for task in range(20) for arm, wins in (("a", 100), ("b", 300))]
    Path("past.csv").write_text("task,arm,successes,trials\n" + "".join(rows))
    return "past.csv"


class PriorProcess:
    def __init__(self, spawn):
        self._spawn, self._address = spawn, f"127.0.0.1:{free_port()}"

    def start(self):
        self.process = self._spawn("family", "serve", "--data", "priors", "--listen", self._address)
        assert "Serving" in self.process.stdout.readline()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


def serve_traffic(name, url, pulls=200, **options):
    """Arm b always wins. Returns the first decision."""
    with brigand.Agent(name, ["a", "b"], url, family="f", **options) as agent:
        decisions = [agent.choose(), *(agent.choose([arm]) for arm in "ab" * (pulls // 2))]
        for decision in decisions:
            agent.reward(decision, float(decision.arm == "b"))
        agent.flush()
    return decisions[0]


def delivery(name="t", version=1, rows=((100, 100), (20, 60), (0, 0)), arms=("a", "b"), **fields):
    task = Task(name=name, version=version, arms=arms, table=pack_rows(np.array(rows, float)))
    return Delivery(**{"family": "f", "reward": "bounded", "task": task} | fields)


def test_import_show_and_forget_on_this_machine(past):
    assert cli_json("family", "import", "f", past)[0].added == 20
    with open_families(None) as families:
        shown = families.show("f")
        assert families.import_table("f", past).unchanged == 20
        Path("arms.csv").write_text("arm,mean\na,0.5\n")
        with pytest.raises(brigand.InputError, match="task, arm, successes and trials"):
            families.import_table("f", "arms.csv")
    assert cli_json("family", "show", "f") == [shown]
    assert [shown.priors[arm]["mean"] for arm in "ab"] == pytest.approx([0.11, 0.31], abs=0.01)
    assert shown.priors["a"]["worth"] > 10 * shown.new_arm["worth"]
    assert "worth in pulls" in cli("family", "show", "f").stdout
    assert cli("family", "list").stdout.split()[4:] == ["f", "bounded", "20", "2"]
    cli("family", "forget", "f")
    assert "no family 'f'" in cli("family", "show", "f", status=1).stderr


def test_runs_accumulate_even_at_once_and_simulate_leaves_them_alone(spawn):
    simulated = brigand.simulate(family="f", runs=1, seed=1, horizon=300)
    assert not Path(os.environ["BRIGAND_HOME"]).exists()
    assert [run.wait() for run in [spawn("run", "--family", "f", *SMALL) for _ in range(2)]] == [0, 0]
    assert "from 2 earlier tasks" in cli_json("run", "--family", "f", *SMALL)[0].notes[0]
    assert brigand.simulate(family="f", runs=1, seed=1, horizon=300) == simulated
    assert cli_json("family", "list")[0].tasks == 3


@pytest.mark.parametrize(
    ("algorithm", "spec"),
    [
        ("pooled", ""),
        ("elimination", "method = 'meta-ts'"),
        ("pooled", "phi_beta = 0.1\ncandi_means = [[0.2, 0.6], [0.6, 0.2]]\nQ = [0.5, 0.5]"),
    ],
)
def test_a_series_is_run_as_it_is_simulated(algorithm, spec):
    Path("tasks.csv").write_text("task,arm,mean\n" + "".join(f"{t},a,0.2\n{t},b,0.{4 + t}\n" for t in range(3)))
    Path("spec.toml").write_text(f"algorithm = {algorithm!r}\n{spec}")
    options = {"arms": "tasks.csv", "family": "f", "agents": 2, "horizon": 60, "seed": 1}
    ran, simulated = brigand.run("spec.toml", **options), brigand.simulate("spec.toml", runs=1, **options)
    assert ran.pulls == simulated.pulls
    assert ran.regret == pytest.approx(sum(task["regret"] for task in ran.task_table))
    assert "from 2 earlier tasks" in ran.notes[0]


def test_the_runs_of_a_sweep_do_not_learn_from_each_other():
    Path("tasks.csv").write_text("task,arm,mean\n1,a,0.2\n1,b,0.5\n2,a,0.2\n2,b,0.5\n")
    options = {"arms": "tasks.csv", "algorithm": "pooled", "family": "f", "agents": 1, "horizon": 40, "seed": 1}
    expected = brigand.simulate(runs=2, **options).pulls
    assert [result.pulls for result in brigand.run(delay_ms=[0, 1], runs=2, **options)] == [expected] * 2
    assert not Path(os.environ["BRIGAND_HOME"]).exists()


def test_an_import_may_have_arms_that_were_never_shown():
    Path("past.csv").write_text("task,arm,successes,trials\n1,a,10,100\n1,b,30,100\n1,c,0,0\n2,a,0,0\n")
    with open_families(None) as families:
        assert families.import_table("f", "past.csv").added == 2
        priors = families.show("f").priors
    assert priors["a"].mean < priors["c"].mean < priors["b"].mean


def test_live_experiments_teach_while_they_run_and_across_a_crash(server):
    assert serve_traffic("first", server.url).probability == pytest.approx(0.5)
    server.kill()
    server.start()
    first = serve_traffic("second", server.url)
    assert (first.arm, first.probability > 0.9) == ("b", True)
    serve_traffic("first", server.url)
    assert server.admin.families.show("f").real == 2

    server.admin.change_arms("second", add=["c"])
    with brigand.Agent("second", server=server.url) as agent:
        assert sum(agent.choose(["a", "c"]).arm == "c" for _ in range(100)) > 90
    assert server.admin.status("second").best_arm == "b"


def test_simulated_evidence_never_reaches_real_experiments(server, past):
    server.admin.families.import_table("f", past)
    server.admin.create("simulated", arms={"a": 0.9, "b": 0.1}, family="f", agents=1, horizon=200)
    real = server.admin.families.show("f").priors
    brigand.Worker("simulated", server.url).run()
    assert "from 20 earlier tasks" in server.admin.wait("simulated").notes[0]
    assert server.admin.families.show("f", simulated=False).priors == real
    assert server.admin.families.show("f", simulated=True).priors != real
    with pytest.raises(brigand.ConflictError, match="has bounded rewards, not gaussian"):
        brigand.Agent("other", ["a", "b"], server.url, family="f", reward="gaussian")


def test_evidence_waits_for_a_service_that_is_away(unstarted_server, spawn):
    priors = PriorProcess(spawn).start()
    priors.kill()
    server = unstarted_server.start("--priors", "priors/agent.url")
    for name in "kept", "deleted":
        serve_traffic(name, server.url)
        assert "the prior service was away" in server.admin.status(name).notes[0]
    server.admin.delete("deleted")
    server.kill()
    server.start("--priors", "priors/agent.url")
    priors.start()
    with brigand.Client("priors/admin.url") as direct:
        eventually(lambda: [family.tasks for family in direct.families.list()] == [2])
        taught = direct.families.show("f")
        server.admin.stop("kept", "b")
        assert server.admin.families.show("f") == taught
    priors.process.terminate()
    assert priors.process.wait() == 0


def test_a_late_delivery_does_not_undo_forget(server):
    serve_traffic("before", server.url)
    with brigand.Client(server.url) as agent, pytest.raises(AccessError):
        agent.families.forget("f")
    server.admin.families.forget("f")
    serve_traffic("before", server.url)
    # From an experiment that began an hour ago, while the service was away.
    server.admin.connection.call(methods.GIVE, delivery(age=3600))
    with pytest.raises(NotFoundError):
        server.admin.families.show("f")
    serve_traffic("after", server.url)
    assert server.admin.families.show("f").tasks == 1


def test_only_a_tasks_latest_version_counts(server):
    early = ((10, 10), (9, 1), (0, 0))
    sent = [delivery("other"), delivery(rows=early), delivery(version=2), delivery(version=2), delivery(rows=early)]
    for message in [*sent, delivery("other", family="g"), delivery(family="g")]:
        server.admin.connection.call(methods.GIVE, message)
    repeated, once = server.admin.families.show("f"), server.admin.families.show("g")
    assert repeated.tasks == 2
    assert repeated.priors["a"] == pytest.approx(once.priors["a"])


def test_a_bad_delivery_changes_nothing(server):
    for message in [
        delivery(rows=((np.nan, 1), (0, 0), (0, 0))),
        delivery(rows=((-1, 1), (0, 0), (0, 0))),
        delivery(rows=((1, 1), (2, 0), (0, 0))),
        delivery(rows=((1, 1), (np.inf, 0), (0, 0)), reward="gaussian"),
        delivery(arms=("a",)),
        delivery(arms=("a", "a")),
        delivery(reward="poisson"),
        delivery(family=""),
        delivery(name=""),
        delivery(age=np.nan),
    ]:
        with pytest.raises(brigand.InputError):
            server.admin.connection.call(methods.GIVE, message)
    assert server.admin.families.list() == []


def test_a_full_disk_is_refused_and_recovered_from(spawn, past):
    pid, (_, most) = PriorProcess(spawn).start().process.pid, resource.getrlimit(resource.RLIMIT_FSIZE)
    with brigand.Client("priors/admin.url") as client:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, most))
        with pytest.raises(brigand.UnavailableError, match="cannot store"):
            client.families.import_table("f", past)
        assert client.families.list() == []
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (most, most))
        assert client.families.import_table("f", past).added == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "meta-ts"}, "are for a family"),
        ({"family": "f", "sigma": 1}, "together"),
        ({"family": "f", "sigma": 1, "sigma_0": 1, "sigma_q": 1}, "are for gaussian rewards"),
        ({"family": "f", "phi_beta": 1, "candi_means": [[0.1, 0.2]]}, "each of the 40 arms"),
    ],
)
def test_hyperparameters_that_do_not_fit_are_named(options, message):
    with pytest.raises(brigand.InputError, match=message):
        brigand.simulate(**options)
