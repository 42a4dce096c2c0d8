"""`python health.py DATA` succeeds if the server on that folder is serving. It speaks TLS, as the server does."""

import sys
from dataclasses import replace
from pathlib import Path

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from brigand.common.rpc.channels import open_channel
from brigand.common.rpc.tls import CONNECT_TIMEOUT_S
from brigand.common.rpc.urls import resolve

url = resolve(Path(sys.argv[1], "agent.url").read_text())
# The advertised name may lead here only once this check has passed.
with open_channel(replace(url, address=f"127.0.0.1:{url.host_and_port[1]}")) as channel:
    check = HealthStub(channel).Check  # type: ignore[attr-defined]
    status = check(HealthCheckRequest(), timeout=CONNECT_TIMEOUT_S).status
sys.exit(status != HealthCheckResponse.SERVING)
