"""The floor: gRPC doing nothing, in plain text. `server M` holds a barrier; `call|stream PORT` meets at it."""

import asyncio
import queue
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

    def streamed(answer):
        async def converse(_, context):
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(await answer(request, context))

        return grpc.stream_stream_rpc_method_handler(converse)

    handlers = {answer.__name__: grpc.unary_unary_rpc_method_handler(answer) for answer in (meet, empty)}
    handlers |= {f"{answer.__name__}-stream": streamed(answer) for answer in (meet, empty)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", handlers)], options=OPTIONS)
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await server.wait_for_termination()


def meet(how, port):
    channel, requests, times = grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS), queue.SimpleQueue(), []
    call = channel.unary_unary("/bare/meet")
    if how == "stream":
        replies = channel.stream_stream("/bare/meet-stream")(iter(requests.get, None), wait_for_ready=True)
    for _ in range(ROUNDS):
        started = time.perf_counter()
        if how == "stream":
            requests.put(bytes(40))
            next(replies)
        else:
            call(bytes(40), wait_for_ready=True)
        times.append(time.perf_counter() - started)
    print(1000 * sorted(times)[ROUNDS // 2], flush=True)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[2]))) if sys.argv[1] == "server" else meet(*sys.argv[1:])
