"""`python health.py DATA` succeeds if the server on that folder is serving. It speaks TLS, as the server does."""

import sys
from pathlib import Path

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from brigand.common.errors import BrigandError
from brigand.common.rpc.connection import Connection
from brigand.common.rpc.methods import Method

CHECK = Method("Health/Check", HealthCheckRequest, HealthCheckResponse, deadline_s=4, package="grpc.health.v1")

try:
    # Not by the advertised address, which may lead here only once this check has passed.
    answer = Connection(Path(sys.argv[1], "health.url").read_text()).call(CHECK, HealthCheckRequest())
except (BrigandError, OSError) as error:
    sys.exit(str(error))
sys.exit(answer.status != HealthCheckResponse.SERVING)
