"""Join URLs, TLS, secrets, and who may call what."""

import stat
import time
from dataclasses import replace

import grpc
import pytest
from conftest import cli, eventually, free_port
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import brigand
from brigand.common.rpc import channels, methods, status
from brigand.common.rpc.urls import resolve
from brigand.proto.control_pb2 import ListRequest
from brigand.server.identity import Identity, replace_secrets


def test_three_faults_give_three_messages_and_none_shows_the_secret(server):
    url = resolve(server.url)
    faults = {
        "refused the secret": replace(url, secret=url.secret[:-1] + "x"),
        "does not match the join URL's fingerprint": replace(url, fingerprint="0" * 64),
        "cannot reach the server": replace(url, address=f"127.0.0.1:{free_port()}"),
    }
    texts = {message: wrong.reveal() for message, wrong in faults.items()} | {"not a whole join URL": server.url[:-9]}
    for message, text in texts.items():
        said = cli("status", "--server", text, status=2 if "whole" in message else 1).stderr
        assert message in said
        assert url.secret[6:20] not in said + server.log.read_text()
    with pytest.raises(brigand.BrigandError, match="refused the secret"):
        brigand.Agent("x", ["a"], texts["refused the secret"])
    assert "fingerprint" in cli("agent", "x", "--server", faults[list(faults)[1]].reveal(), status=1).stderr


def test_only_the_admin_may_stop_delete_or_change_arms(server):
    with brigand.Client(server.url) as agent:
        agent.create("x", arms=["a", "b"], algorithm="pooled")
        for attempt in (
            lambda: agent.stop("x", "a"),
            lambda: agent.delete("x"),
            lambda: agent.change_arms("x", add=["c"]),
        ):
            with pytest.raises(brigand.BrigandError, match="only the admin"):
                attempt()
        assert (agent.status("x").state, list(agent.status("x").pulls)) == ("running", ["a", "b"])


def test_files_are_private(server):
    assert {stat.S_IMODE(path.stat().st_mode) for path in server.data.iterdir()} == {0o600}


def test_health_is_open_and_all_else_is_denied_without_a_secret_or_a_rule(server):
    url = resolve(server.url)

    def status_of(path, metadata):
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(path)(ListRequest().SerializeToString(), metadata=metadata, timeout=30)
        return refusal.value.code(), refusal.value.details()

    with channels.open_channel(url) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert health.status == health.SERVING
        for method in vars(methods).values():
            if isinstance(method, methods.Method):
                assert status_of(method.path, ())[0] == grpc.StatusCode.UNAUTHENTICATED
        for version in ("v1", "v1alpha"):
            reflection = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            assert status_of(reflection, ())[0] == grpc.StatusCode.UNAUTHENTICATED
        assert status_of("/brigand.v1.Admin/Other", status.metadata_for(url))[0] == grpc.StatusCode.PERMISSION_DENIED
        newer = (status.metadata_for(url)[0], (status.PROTOCOL_HEADER, "1"))
        assert "speaks protocol 1 and the server 2" in status_of(methods.LIST.path, newer)[1]
    with pytest.raises(brigand.UnavailableError), brigand.Client(f"brigand+insecure://{url.address}") as plain:
        plain.experiments()


def test_insecure_needs_no_secret_and_reflection_describes_every_call(unstarted_server):
    server = unstarted_server.start("--insecure")
    assert server.url == f"brigand+insecure://{server.address}"
    with brigand.Agent("x", ["a"], server.url) as agent:
        agent.reward(agent.choose().token, 1)
    assert server.admin.status("x").pulls == {"a": 1}
    with channels.open_channel(resolve(server.url)) as channel:
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert {"brigand.v1.Rounds", "brigand.v1.Live"} < set(reflected.get_services())
        (service,) = reflected.FindFileContainingSymbol("brigand.v1.Rounds").service
        assert [method.name for method in service.method] == ["Join", "Attend", "Exchange"]


def test_a_leaked_secret_is_replaced_and_data_and_tokens_are_kept(server):
    with brigand.Agent("x", ["a"], server.agent_file) as following, brigand.Client(server.url) as leaked:
        token = following.choose().token
        following.reward(following.choose(), 1)
        following.flush()
        cli("rotate", "--data", server.data)

        def refused():
            try:
                leaked.experiments()
            except brigand.BrigandError as error:
                return "refused the secret" in str(error)

        eventually(refused)
        following.reward(following.choose(), 1)
        with brigand.Agent("x", server=server.agent_file) as fresh:
            fresh.reward(token, 1)
            following.flush()
            following.reward(fresh.choose().token, 1)
    with brigand.Client(server.admin_file) as admin:
        assert admin.status("x").pulls == {"a": 4}


def test_a_former_key_is_kept_for_as_long_as_a_token_can_live_however_many_follow_it(tmp_path, monkeypatch):
    identity = Identity(tmp_path, None, None, insecure=False)
    (first,), started = identity.token_keys, time.time()
    for _ in range(7):
        replace_secrets(tmp_path)
    identity.reload()
    assert len(identity.token_keys) == 8
    assert started <= identity.retired_at[first] <= time.time()
    monkeypatch.setattr(time, "time", lambda: started + 368 * 86_400)
    identity.reload()
    assert len(identity.token_keys) == 1
