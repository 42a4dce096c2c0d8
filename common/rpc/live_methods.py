"""The call of live Agents."""

from brigand.common.rpc.methods import Method
from brigand.proto.live_pb2 import SyncReply, SyncRequest

SYNC = Method("Live/Sync", SyncRequest, SyncReply, conversation=True)
