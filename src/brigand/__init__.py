"""Thompson sampling for a fleet: every machine decides locally, and all learn as one."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brigand.agent.live.agent import Agent as Agent
    from brigand.agent.live.agent import AgentStatus as AgentStatus
    from brigand.agent.live.decision import Decision as Decision
    from brigand.agent.rounds.worker import Worker as Worker
    from brigand.agent.sources.reward_function import Pull as Pull
    from brigand.common.algorithms.elimination.rules import Rule as Rule
    from brigand.common.algorithms.elimination.rules import Standing as Standing
    from brigand.common.algorithms.interface import Algorithm as Algorithm
    from brigand.common.errors import BrigandError as BrigandError
    from brigand.common.errors import ConflictError as ConflictError
    from brigand.common.errors import FlushTimeoutError as FlushTimeoutError
    from brigand.common.errors import InputError as InputError
    from brigand.common.errors import UnavailableError as UnavailableError
    from brigand.common.results import Result as Result
    from brigand.common.rpc.client import Client as Client
    from brigand.common.stats.evidence import Evidence as Evidence
    from brigand.lab.launcher import run as run
    from brigand.lab.meta_ts import BernoulliMetaTS as BernoulliMetaTS
    from brigand.lab.meta_ts import GaussianMetaTS as GaussianMetaTS
    from brigand.lab.simulation import simulate as simulate
    from brigand.report.writer import write_report as write_report
    from brigand.server.serving import Server as Server

# Each is imported on first use, so that an agent process does not load the server, nor `brigand --help` NumPy.
_MODULES = {
    "Agent": "agent.live.agent",
    "AgentStatus": "agent.live.agent",
    "Algorithm": "common.algorithms.interface",
    "BernoulliMetaTS": "lab.meta_ts",
    "BrigandError": "common.errors",
    "Client": "common.rpc.client",
    "ConflictError": "common.errors",
    "Decision": "agent.live.decision",
    "Evidence": "common.stats.evidence",
    "FlushTimeoutError": "common.errors",
    "GaussianMetaTS": "lab.meta_ts",
    "InputError": "common.errors",
    "Pull": "agent.sources.reward_function",
    "Result": "common.results",
    "Rule": "common.algorithms.elimination.rules",
    "Server": "server.serving",
    "Standing": "common.algorithms.elimination.rules",
    "UnavailableError": "common.errors",
    "Worker": "agent.rounds.worker",
    "run": "lab.launcher",
    "simulate": "lab.simulation",
    "write_report": "report.writer",
}
__all__ = list(_MODULES)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'brigand' has no attribute {name!r}")
    return getattr(importlib.import_module(f"brigand.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
