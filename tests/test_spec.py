"""Options, from a file or a flag, and what is said when they are wrong."""

from pathlib import Path

import pytest
from conftest import cli, cli_json

import brigand


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_file_finds_its_table_and_flags_override_it(encoding):
    Path("study").mkdir()
    Path("study/stars.csv").write_text("Arm;Mean\ncafé;4,5\nb;2\n")
    text = "arms = 'stars.csv'\r\nreward-range = [1, 5]\r\nagents = [1, 2]\r\nhorizon = 50\r\nruns = 2\r\n"
    Path("study/spec.toml").write_text(text, encoding)
    results = cli_json("simulate", "study/spec.toml", "--horizon", 500)
    assert [(result.agents, result.horizon, result.best_arm) for result in results] == [
        (1, 500, "café"),
        (2, 500, "café"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agents = 2\nhorizn = 5\n", "spec.toml, line 2: unknown option 'horizn'; did you mean horizon?"),
        ("agents = 0\n", "spec.toml, line 1: agents is 0, but should be greater than or equal to 1"),
        (
            "algorithm = pooled\n",
            "not valid TOML: Invalid value (at line 1, column 13), in 'algorithm = pooled'; write",
        ),
        ("seed = 1\nagents\xa0= 4\n", r"in 'agents\xa0= 4'"),
        ("", "spec.toml has no options"),
        ("arms = 'nowhere.csv'\n", "nowhere.csv"),
    ],
)
def test_a_fault_in_a_spec_gets_one_line(text, message):
    Path("spec.toml").write_text(text)
    done = cli("run", "spec.toml", status=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agents": 10**6}, "less than or equal to 5000"),
        ({"agents": "four"}, "agents is 'four'"),
        ({"budget": "2,500"}, "write 2500 for one number"),
        ({"horizon": "100,000"}, "write 100000 for one number"),
        ({"arms": {"a": 0.1, "b": "x"}}, "arms has 'x', which should be a valid number"),
        ({"arms": [None]}, "an arm must be a string, a number or an Enum member"),
        ({"family": "f", "sigma": 1, "sigma_0": 0, "sigma_q": 1}, "equal to 1e-50$"),
        ({"spec": "arms.csv"}, "give it as --arms arms.csv"),
        ({"agents": []}, "combinations"),
        ({"algorithm": "ucb"}, "'elimination', 'paper'"),
        ({"algorithm": "paper", "budget": 10}, "need the pooled algorithm"),
        ({"reward_range": "5,1"}, "LOW below HIGH"),
        ({"reward_range": "0,nan"}, "reward_range"),
        ({"stop_at": 95}, "stop_at is 95"),
        ({"reward_window": 60}, "live traffic"),
        ({"arms": {"a": 2}}, "outside the reward range 0,1"),
        ({"arms": {"a": 2}, "reward": "gaussian"}, "sd column"),
        ({"arms": ["a", "b"]}, "true means"),
        ({"arms": {str(number): 0 for number in range(200_001)}}, "1 to 200,000 arms"),
        ({"rule": "math:pi"}, "cannot be called"),
        ({"rule": "pathlib:Path"}, "subclass of brigand.Rule"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(brigand.InputError, match=message):
        brigand.simulate(**options)


@pytest.mark.parametrize("folder", ["study", "."])
def test_a_specs_reward_function_is_looked_for_beside_it_and_then_here(folder):
    Path("study").mkdir()
    Path("judge.py").write_text("def score(arm):\n    return arm == 'a'\n")
    Path(folder, "answers.py").write_text("RIGHT = 'b'\n")
    Path(folder, "judge.py").write_text("from answers import RIGHT\n\ndef score(arm):\n    return arm == RIGHT\n")
    Path("study/spec.toml").write_text("arms = ['a', 'b']\nreward_fn = 'judge:score'\nbudget = 20\nagents = 1\n")
    assert cli_json("run", "study/spec.toml")[0].best_arm == "b"
