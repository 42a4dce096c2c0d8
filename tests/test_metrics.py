"""What Prometheus reads from a server."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from test_pages import fetch, printed_address

import brigand

LIVE = "brigand_arm_share", "brigand_arm_mean_reward", "brigand_last_change_timestamp_seconds"


def scrape(url):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    families = text_string_to_metric_families(fetch(f"{url}metrics").text)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_calls_are_counted_by_method_and_status(server):
    url = printed_address(server)
    server.admin.create("alone", agents=1, horizon=2000)
    brigand.Worker("alone", server.url).run()
    rounds = server.admin.status("alone").rounds
    with pytest.raises(brigand.BrigandError, match="no experiment"):
        server.admin.status("missing")

    metrics = scrape(url)
    assert metrics["brigand_calls_total", "OK", "Rounds/Exchange"] == rounds
    assert metrics["brigand_calls_total", "OK", "Experiments/Status"] == 1
    assert metrics["brigand_calls_total", "NOT_FOUND", "Experiments/Status"] == 1
    assert metrics["brigand_call_duration_seconds_bucket", "+Inf", "Rounds/Exchange"] == rounds
    assert metrics["brigand_call_duration_seconds_sum", "Rounds/Exchange"] > 0
    assert metrics["brigand_store_up",] == 1


def test_experiments_and_agents_are_counted(server):
    url = printed_address(server)
    before = scrape(url)
    server.admin.create("idle", agents=2)
    with brigand.Agent("routes", arms=["a", "b"], server=server.url) as agent:
        agent.reward(agent.choose(), 1)
        agent.flush()
        during = scrape(url)

    assert during["brigand_experiments",] == 2
    assert during["brigand_loaded_experiments", "running"] == 1
    assert during["brigand_agents", "alive"] == 1
    assert {key[0] for key in during.keys() - before.keys()} == set(LIVE)
    assert scrape(url)["brigand_agents", "alive"] == 0


def test_live_traffic_has_shares_means_and_its_last_change_for_a_bounded_number_of_arms(server):
    url, best = printed_address(server), 'the "best"\\ arm'
    with brigand.Agent("routes", [best, *(f"arm-{number}" for number in range(30))], server.url) as agent:

        def play(working):
            for _ in range(20):
                for decision in [agent.choose() for _ in range(100)]:
                    agent.reward(decision, decision.arm == working)
                agent.flush()
            server.admin.status("routes")
            return scrape(url)

        before, after = play(best), play("arm-7")

    assert sum(key[0] == "brigand_arm_share" for key in before) == 20
    assert before["brigand_arm_share", best, "routes"] > 0.9
    assert before["brigand_arm_mean_reward", best, "routes"] > 0.99
    assert after["brigand_arm_share", "arm-7", "routes"] > 0.5
    assert before[LIVE[2], "routes"] == 0 < after[LIVE[2], "routes"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_the_manuals_alert_fires_on_a_change_and_not_before():
    manual = (Path(__file__).parent.parent / "docs" / "live-model.md").read_text()
    Path("rules.yml").write_text(re.search(r"```yaml.*\n((?s:.*?))```", manual)[1])
    Path("test.yml").write_text(f"""
        rule_files: [rules.yml]
        tests:
          - interval: 1m
            input_series: [{{series: '{LIVE[2]}{{experiment="routes"}}', values: 0x10 600x40}}]
            alert_rule_test:
              - {{eval_time: 9m, alertname: ArmChanged}}
              - eval_time: 12m
                alertname: ArmChanged
                exp_alerts:
                  - exp_labels: {{experiment: routes}}
                    exp_annotations: {{summary: An arm of routes has changed; its page says which.}}
              - {{eval_time: 40m, alertname: ArmChanged}}
    """)
    for command in ("check rules rules.yml", "test rules test.yml"):
        done = subprocess.run(["promtool", *command.split()], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
