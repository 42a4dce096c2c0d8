"""python -m benchmarks [PART[:FUNCTION] ...] [--scenarios FOLDER]"""

import argparse
import importlib
import inspect
import resource
from pathlib import Path

SPEED = [
    "decisions",
    "rounds",
    "syncs",
    "startup",
    "simulation",
    "scaling",
    "context_speed",
    "calls",
    "tables",
    "gateway",
]
STATISTICS = ["regret", "search", "traffic", "changing", "context", "families"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(SPEED + STATISTICS)}, idle")
    parser.add_argument("--scenarios", type=Path, metavar="FOLDER", help="arms tables for the parts on regret")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for part in arguments.parts or SPEED + (STATISTICS if arguments.scenarios else []):
        module, _, name = part.partition(":")
        function = getattr(importlib.import_module(f"benchmarks.{module}"), name or "figures")
        function(arguments.scenarios) if "scenarios" in inspect.signature(function).parameters else function()
