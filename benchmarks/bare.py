"""The floor: gRPC doing nothing, in plain text. `server M` holds a barrier for M clients; `client PORT` meets at it."""

import asyncio
import sys
import time

import grpc

ROUNDS = 200
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.server.max_pending_requests", 50_000)]


async def serve(clients):
    waiting = []

    async def meet(request, context):
        waiting.append(released := asyncio.get_running_loop().create_future())
        if len(waiting) == clients:
            for call in waiting:
                call.set_result(None)
            waiting.clear()
        await released
        return request

    async def empty(request, context):
        return b""

    handlers = {"meet": grpc.unary_unary_rpc_method_handler(meet), "empty": grpc.unary_unary_rpc_method_handler(empty)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", handlers)], options=OPTIONS)
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await server.wait_for_termination()


def meet(port):
    call, times = grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS).unary_unary("/bare/meet"), []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        call(bytes(40), wait_for_ready=True)
        times.append(time.perf_counter() - started)
    print(1000 * sorted(times)[ROUNDS // 2], flush=True)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[2]))) if sys.argv[1] == "server" else meet(sys.argv[2])
