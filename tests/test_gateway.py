import datetime
import http.client
import ipaddress
import json
import shutil
import socket
import ssl
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from conftest import cli, eventually
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import ErrorCode
from prometheus_client.parser import text_string_to_metric_families

import brigand
from brigand.agent.live.local_state import read_file
from brigand.common.rpc.urls import resolve
from brigand.proto.stored_live_pb2 import OutboxState

ARMS = ["a", "b", "c"]
CHOOSE, REWARD, FLAG = "/v1/experiments/routes/choose", "/v1/reward", "/ofrep/v1/evaluate/flags/routes"


class GatewayProcess:
    def __init__(self, spawn, server, *arguments, listen="127.0.0.1:0", tls=None, **options):
        self.process = spawn("gateway", "--server", server, "--listen", listen, *arguments, **options)
        line = self.process.stdout.readline()
        assert line.startswith("Serving at"), self.process.stderr.read()
        self.port, self.secret = urlsplit(line.split()[2].rstrip(".")).port, resolve(server).secret
        self.url = f"http://127.0.0.1:{self.port}"
        self._tls = tls

    def request(self, method, path, body=None, headers=None):
        if self._tls:
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(
                method, path, body, {"Authorization": f"Bearer {self.secret}"} if headers is None else headers
            )
            answer = connection.getresponse()
            text = answer.read().decode()
            return answer.status, json.loads(text) if text.startswith("{") else text
        finally:
            connection.close()

    def post(self, path, status=200, **body):
        answered, answer = self.request("POST", path, json.dumps(body))
        assert answered == status, answer
        return answer

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0
        assert "Traceback" not in self.process.stderr.read()


@pytest.fixture
def gateway(spawn, server):
    server.admin.create("routes", algorithm="pooled", arms=ARMS)
    started = GatewayProcess(spawn, server.agent_file)
    yield started
    started.stop()


def totals(server, name="routes"):
    result = server.admin.status(name)
    return Counter(result.pulls), Counter(result.rewards)


def test_totals_are_exact_across_two_gateways_and_python_with_the_server_killed_once(spawn, server):
    server.admin.create("routes", algorithm="pooled", arms=ARMS)
    one, two = (GatewayProcess(spawn, server.agent_file, "--log", "log.jsonl", "--state", own) for own in "12")
    pulls, rewards = Counter(), Counter()

    def visit(deciding, rewarding, times):
        for number in range(times):
            decision = deciding.post(CHOOSE)
            for each in (rewarding, rewarding, deciding)[: 1 + number % 3]:
                each.post(REWARD, token=decision["token"], reward=number % 2)
            pulls[decision["arm"]] += 1
            rewards[decision["arm"]] += number % 2

    with brigand.Agent("routes", server=server.agent_file, log="log.jsonl") as agent:
        ours, theirs = agent.choose(), one.post(CHOOSE)
        assert one.post(REWARD, token=ours.token, reward=False) == {"accepted": True, "reason": None}
        agent.reward(theirs["token"], 0)
        pulls.update([ours.arm, theirs["arm"]])
    visit(one, one, 50)
    server.kill()
    # The second has yet to hear of the experiment, so it can take rewards and cannot decide.
    visit(one, two, 50)
    assert "error" in two.post(CHOOSE, 503)
    assert two.request("GET", "/healthz", headers={}) == (200, {"status": "serving"})
    server.start()
    eventually(lambda: two.request("POST", CHOOSE, '{"among": ["none"]}')[0] == 400)
    visit(two, one, 50)
    one.stop()
    two.stop()
    assert totals(server) == (pulls, rewards)
    records = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]
    arms = {record["id"]: record["arm"] for record in records if record["type"] == "decision"}
    earned = {record["id"]: record["reward"] for record in records if record["type"] == "reward"}
    assert Counter(arms.values()) == pulls
    assert Counter(arms[key] for key, reward in earned.items() if reward) == rewards


def test_what_a_killed_gateway_saved_is_sent_by_the_next_without_being_asked(spawn, server):
    server.admin.create("routes", algorithm="pooled", arms=["a"])
    first = GatewayProcess(spawn, server.agent_file, "--state", "state")
    token = first.post(CHOOSE)["token"]
    server.kill()
    first.post(REWARD, token=token, reward=1)
    eventually(lambda: any(read_file(path, OutboxState).token_rewards for path in Path("state").glob("*/outbox-*")))
    first.process.kill()
    server.start()
    second = GatewayProcess(spawn, server.agent_file, "--state", "state")
    eventually(lambda: totals(server) == ({"a": 1}, {"a": 1}))
    second.stop()


def test_a_request_that_never_ends_is_cut_off_and_an_idle_connection_is_not(spawn, server):
    hasty = "import brigand.gateway.serving as s, runpy; s.REQUEST_S = 0.3; runpy.run_module('brigand', {}, '__main__')"
    gateway = GatewayProcess(spawn, server.agent_file, command=[sys.executable, "-c", hasty])
    idle = http.client.HTTPConnection("127.0.0.1", gateway.port)

    def healthy():
        idle.request("GET", "/healthz")
        return b"serving" in idle.getresponse().read()

    def cut_off(slow):
        with suppress(ConnectionError):
            return not slow.send(b" ")
        return True

    assert healthy()
    head = f"POST {REWARD} HTTP/1.1\r\nContent-Length: 99999\r\nX-API-Key: {gateway.secret}\r\n"
    for beginning in (head + "X-Slow: a", head + "\r\n{"):
        with socket.create_connection(("127.0.0.1", gateway.port)) as slow:
            slow.sendall(beginning.encode())
            eventually(lambda slow=slow: cut_off(slow))
    assert healthy()
    idle.close()
    gateway.stop()


def test_an_offer_of_http_2_is_passed_over_and_the_body_is_read(gateway):
    """Java's own client makes one with each request to an http:// URL."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    with closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as java:

        def post(path, **body):
            java.request("POST", path, json.dumps(body), headers | {"X-API-Key": gateway.secret})
            return json.load(java.getresponse())

        decision = post(CHOOSE, among=["b"])
        assert (decision["arm"], decision["probability"]) == ("b", 1)
        assert post(REWARD, token=decision["token"], reward=1)["accepted"]


def test_choosing_and_every_refusal(gateway, server):
    decision = gateway.post(CHOOSE, among=["b", "unknown"], context={"device": "phone", "basket": 31.5, "new": True})
    assert (decision["arm"], decision["probability"]) == ("b", 1)
    first = gateway.post(CHOOSE)
    assert [gateway.post(CHOOSE, previous=first["token"]) for _ in range(10)] == [first] * 10
    assert gateway.request("POST", CHOOSE)[1]["arm"] in ARMS
    assert gateway.request("GET", CHOOSE)[0] == 405
    server.admin.create("rounds", agents=2)
    server.admin.create("shop/é 1", algorithm="pooled", arms=["x"], reward_range=(0, 100))
    other = gateway.post(f"/v1/experiments/{quote('shop/é 1')}/choose")
    assert gateway.post(REWARD, token=other["token"], reward=55)["accepted"]
    token = decision["token"]
    for path, body, status, words in [
        (CHOOSE, "{", 400, "must be a JSON object"),
        (CHOOSE, "[]", 400, "must be a JSON object"),
        (CHOOSE, b'{"previous": "\xff"}', 400, "must be a JSON object"),
        (CHOOSE, '{"amongst": []}', 400, "unknown field 'amongst'; the fields are context, among, previous"),
        (CHOOSE, '{"among": "a"}', 400, "among must be a list of names"),
        (CHOOSE, '{"context": {"a": [1]}}', 400, "context must be an object"),
        (CHOOSE, " " * 300_000, 413, "limit of 256 KiB"),
        ("/v1/experiments/rutes/choose", "", 404, "brigand create"),
        ("/v1/experiments/rounds/choose", "", 404, "no live experiment 'rounds'"),
        (f"/v1/experiments/{'x' * 200}/choose", "", 404, "no live experiment"),
        ("/v1/choose", "", 404, "/openapi.json"),
        (REWARD, json.dumps({"token": token}), 400, "reward is missing"),
        (REWARD, json.dumps({"token": token, "reward": "1"}), 400, "finite number"),
        (REWARD, json.dumps({"token": token, "reward": float("nan")}), 400, "finite number"),
        (REWARD, json.dumps({"token": token, "reward": 55}), 400, "range"),
        (REWARD, json.dumps({"token": token[:-4] + "0" * 4, "reward": 1}), 400, "not a token of this server"),
        (REWARD, json.dumps({"token": "b", "reward": 1}), 400, "not a token of this server"),
    ]:
        answered, answer = gateway.request("POST", path, body)
        assert (answered, words in answer["error"]) == (status, True), answer
    assert gateway.post(REWARD, token=token, reward=1)["accepted"]
    eventually(lambda: totals(server)[1] == Counter(b=1))
    assert len(server.admin.experiments()) == 3

    server.admin.delete("routes")
    eventually(lambda: gateway.request("POST", CHOOSE)[0] == 404)
    server.admin.create("routes", algorithm="pooled", arms=["new"])
    assert eventually(lambda: gateway.request("POST", CHOOSE)[1].get("arm")) == "new"


def test_the_secret_limits_and_metrics(gateway, server):
    admin = resolve(server.admin_file).secret
    for headers in [{}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {admin}"}, {"X-API-Key": "é"}]:
        assert [gateway.request("POST", path, headers=headers)[0] for path in (CHOOSE, REWARD, FLAG)] == [401] * 3
    assert gateway.request("POST", CHOOSE, headers={"X-API-Key": gateway.secret})[0] == 200
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"x"))
        assert b"limit of 64 KiB" in connection.makefile("rb").read()
    text = gateway.request("GET", "/metrics", headers={})[1]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {
        (sample.name.removeprefix("brigand_gateway_"), *sample.labels.values()): sample.value for sample in samples
    }
    assert values["request_duration_seconds_count", "choose", "401"] == 4
    assert values["request_duration_seconds_count", "choose", "200"] == values["experiments", "connected"] == 1
    assert "routes" not in text

    cli("rotate", "--data", server.data)
    eventually(lambda: gateway.request("POST", CHOOSE)[0] == 401)
    gateway.secret = resolve(server.agent_file).secret
    gateway.post(CHOOSE)


def test_beyond_loopback_it_needs_tls_and_metrics_need_the_secret(spawn, server):
    server.admin.create("routes", algorithm="pooled", arms=ARMS)
    arguments = "gateway", "--server", server.admin_file, "--listen", "0.0.0.0:0"
    assert "needs TLS" in cli(*arguments, status=2).stderr
    assert "together" in cli(*arguments, "--key", "key.pem", status=2).stderr
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=gateway")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).add_extension(hosts, critical=False)
    pem = serialization.Encoding.PEM
    Path("own.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    Path("key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations("own.pem")
    options = "--certificate", "own.pem", "--key", "key.pem"
    gateway = GatewayProcess(spawn, server.admin_file, *options, listen="0.0.0.0:0", tls=tls)
    # Given the admin's URL, it still takes only the agents' secret.
    gateway.post(CHOOSE, 401)
    assert gateway.request("GET", "/metrics")[0] == 401
    gateway.secret = resolve(server.agent_file).secret
    assert gateway.post(CHOOSE)["arm"] in ARMS
    assert gateway.request("GET", "/metrics")[0] == 200


def test_with_no_secret_it_takes_no_calls_from_web_pages(spawn, unstarted_server):
    server = unstarted_server.start("--insecure")
    server.admin.create("routes", algorithm="pooled", arms=ARMS)
    gateway = GatewayProcess(spawn, server.agent_file)
    assert gateway.request("POST", CHOOSE, headers={})[0] == 200
    assert gateway.request("POST", CHOOSE, headers={"Origin": "https://example.com"})[0] == 403


def test_openfeatures_own_provider(spawn, server, monkeypatch):
    server.admin.create("routes", algorithm="pooled", arms=ARMS)
    gateway = GatewayProcess(spawn, server.agent_file, "--log", "log.jsonl")
    # Set after the gateway has started, since only this client heeds a proxy.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    api.set_provider(OFREPProvider(gateway.url, headers_factory=lambda: {"Authorization": f"Bearer {gateway.secret}"}))
    client = api.get_client()

    def evaluate(visitor, flag="routes", **attributes):
        return client.get_string_details(flag, "default", EvaluationContext(visitor, attributes))

    eventually(lambda: evaluate("kim", "rutes").error_code == ErrorCode.FLAG_NOT_FOUND)
    assert evaluate("kim", among="a").error_code == ErrorCode.INVALID_CONTEXT
    visits = [[evaluate(f"visitor-{n}", device="phone", tags=["x"]) for n in range(20)] for _ in range(3)]
    assert visits[0] == visits[1] == visits[2]
    assert len({visit.flag_metadata["token"] for visit in visits[0]}) == 20
    first = visits[0][0]
    assert (first.reason, first.variant, first.error_code) == ("SPLIT", first.value, None)
    # As another gateway would be told.
    assert evaluate("stranger", previous=first.flag_metadata["token"]) == first
    assert gateway.post(REWARD, token=first.flag_metadata["token"], reward=1)["accepted"]
    assert gateway.request("POST", FLAG, "{")[1]["errorCode"] == "PARSE_ERROR"
    assert gateway.post("/ofrep/v1/evaluate/flags", 400)["errorCode"] == "GENERAL"
    api.clear_providers()
    gateway.stop()
    records = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]
    assert [record["context"] for record in records if record["type"] == "decision"] == [{"device": "phone"}] * 20
    assert totals(server)[1] == Counter({first.value: 1})


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_manuals_lines_of_node(gateway, server):
    page = (Path(__file__).parent.parent / "docs/gateway.md").read_text()
    Path("visit.mjs").write_text(page.partition("```js\n")[2].partition("```")[0])
    environment = {"GATEWAY": gateway.url, "SECRET": gateway.secret}
    done = subprocess.run([shutil.which("node"), "visit.mjs"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    eventually(lambda: totals(server)[1] == Counter({done.stdout.strip(): 1}))


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_answer_that_is_not_described(gateway, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("schemathesis.toml").write_text(
        '[[operations]]\ninclude-operation-id-regex = "choose|evaluate"\nparameters = { name = "routes" }\n'
    )
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{gateway.url}/openapi.json", "--checks", checks]
    options = ["--header", f"Authorization: Bearer {gateway.secret}", "--max-examples", "100", "--seed", "1"]
    done = subprocess.run([*command, *options, "--phases", "coverage,fuzzing"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert 'call="choose",code="200"' in gateway.request("GET", "/metrics")[1]


def test_the_demo_traffic(spawn, server):
    gateway = GatewayProcess(spawn, server.agent_file)
    script = Path(__file__).parent.parent / "deploy/traffic.py"
    traffic = spawn("--server", server.agent_file, "--gateway", gateway.url, command=[sys.executable, script])
    assert "Sending" in traffic.stdout.readline(), traffic.stderr.read()
    eventually(lambda: totals(server, "demo")[0].total() > 10)
