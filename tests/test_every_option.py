"""No option is ignored in silence: each one that a command accepts changes what it does."""

from dataclasses import fields
from pathlib import Path

import pytest
from conftest import cli

import brigand
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.from_spec import tables_of
from brigand.common.spec.validation import gather_options, spec_for_server

# A value for each that is not its default. A new option must be added here.
VALUES = {
    **dict.fromkeys(("sigma", "sigma_0", "sigma_q", "phi_beta"), 0.5),
    **dict.fromkeys(("agents", "top", "tasks", "concurrency", "runs", "retries"), 2),
    **dict.fromkeys(("pull_timeout", "lease", "patience", "reward_window", "delay_ms", "rounds", "seed"), 7),
    **dict.fromkeys(("live", "resume"), True),
    **dict.fromkeys(("family", "name", "server"), "other"),
    "method": "meta-ts",
    "candi_means": [0.2, 0.8],
    "Q": [1, 9],
    "horizon": 170,
    "budget": 150,
    "algorithm": "paper",
    "reward": "gaussian",
    "reward_range": (0, 2),
    "goal": "minimize",
    "rule": "brigand:Rule",
    "stop_at": 0.6,
    "tolerance": 0.3,
    "min_share": 0.1,
    "control": "a",
    "arms": {"a": 0.9, "b": 0.1},
    "columns": {"successes": "later"},
    "cases": ["one", "two"],
    "reward_fn": "judge:score",
    "ray": "no address",
}
OPTIONS = pytest.mark.parametrize("key", [each.name for each in fields(Spec)])


@pytest.fixture
def arms():
    rows = "".join(
        f"{arm},{task},{wins},100,{90 - wins}\n"
        for task in "123"
        for arm, wins in zip("abc", (30, 50, 55), strict=True)
    )
    Path("tasks.csv").write_text("arm,task,successes,trials,later\n" + rows)
    Path("arms.csv").write_text("arm,successes,trials,later\na,30,100,60\nb,50,100,40\nc,55,100,10\n")


@OPTIONS
@pytest.mark.parametrize("algorithm", ["elimination", "pooled"])
def test_it_changes_a_simulation_or_is_refused(arms, algorithm, key):
    def outcome(**more):
        options = {"arms": "tasks.csv", "algorithm": algorithm, "horizon": 300, "runs": 1, "seed": 1}
        result = brigand.simulate(**options | more)
        return result.pulls, result.regret

    try:
        changed = outcome(**{key: VALUES[key]})
    except brigand.InputError:
        return
    assert changed != outcome()


@OPTIONS
@pytest.mark.parametrize("kind", [{"agents": 3}, {"algorithm": "pooled"}], ids=["rounds", "live"])
def test_it_changes_the_experiment_that_is_created_or_is_refused(arms, kind, key):
    def created(**more):
        spec = spec_for_server(*gather_options(None, {"arms": "arms.csv", "seed": 1} | kind | more))
        definition = define("x", spec, *tables_of(spec))
        definition.ClearField("request")
        return definition, spec.resume

    if (key, kind) == ("live", {"algorithm": "pooled"}):
        return  # It is that already.
    try:
        changed = created(**{key: VALUES[key]})
    except brigand.InputError:
        return
    assert changed != created()


def test_options_for_real_calls_need_some_and_a_spec_files_idle_keys_are_named():
    assert "concurrency is for real calls" in cli("run", "--concurrency", 8, status=2).stderr
    Path("spec.toml").write_text("horizon = 50\nlease = 60\n")
    assert "spec.toml, line 2: lease is not for `brigand simulate`" in cli("simulate", "spec.toml", "--runs", 1).stderr


def test_means_that_live_traffic_cannot_start_from_are_named(caplog):
    spec = spec_for_server({"arms": {"a": 0.1, "b": 0.2}, "algorithm": "pooled"}, {})
    define("x", spec, *tables_of(spec))
    assert "give successes and trials" in caplog.text
