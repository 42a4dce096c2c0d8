"""Made-up visitors for a gateway, so that there is something to see on the live page. It runs until it is ended."""

import argparse
import json
import random
import time
from urllib.request import ProxyHandler, Request, build_opener

import brigand
from brigand.common.rpc.urls import agent_secret, resolve

RATES = {"old": 0.10, "bold": 0.13, "plain": 0.11, "loud": 0.06}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="agent.url")
    parser.add_argument("--gateway", default="http://127.0.0.1:7073")
    parser.add_argument("--rate", type=float, default=50, help="visitors a second")
    arguments = parser.parse_args()
    # A gateway creates nothing, so an Agent does.
    with brigand.Agent("demo", list(RATES), arguments.server, control="old") as creator:
        creator.flush(None)
    opener = build_opener(ProxyHandler({}))

    def post(path, **body):
        secret = agent_secret(resolve(arguments.server).secret)
        request = Request(arguments.gateway + path, json.dumps(body).encode(), {"Authorization": f"Bearer {secret}"})
        with opener.open(request, timeout=10) as answer:
            return json.load(answer)

    print(f"Sending {arguments.rate:g} visitors a second to the experiment demo.", flush=True)
    while True:
        try:
            decision = post("/v1/experiments/demo/choose")
            post("/v1/reward", token=decision["token"], reward=random.random() < RATES.get(decision["arm"], 0))
            time.sleep(1 / arguments.rate)
        except OSError as error:
            print(f"The gateway did not answer: {error}", flush=True)
            time.sleep(1)
