"""What Prometheus reads from a server."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from test_pages import fetch, printed_address

import brigand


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


def test_experiments_and_agents_are_counted_without_adding_series(server):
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
    assert during.keys() == before.keys()
    assert scrape(url)["brigand_agents", "alive"] == 0
