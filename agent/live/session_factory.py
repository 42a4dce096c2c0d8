"""From an Agent's arguments to its session."""

import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from brigand.agent.live.arm_values import ArmValues
from brigand.agent.live.core import AgentCore
from brigand.agent.live.local_state import LocalState
from brigand.agent.live.model_store import ModelStore
from brigand.agent.live.session import LocalSession, ServerSession
from brigand.common.errors import InputError, UnavailableError
from brigand.common.live.terms import check_agrees, with_arms
from brigand.common.rpc.urls import ServerUrl, resolve, token_key
from brigand.common.spec.arm_names import name_of
from brigand.common.spec.definition import check_name, define
from brigand.common.spec.options import Spec
from brigand.common.spec.settings import complete_settings, given_settings
from brigand.common.spec.tables.arms import ArmsTable, read_arms
from brigand.common.spec.tables.sources import is_table
from brigand.common.spec.tables.text import normalize_name
from brigand.common.spec.validation import validated
from brigand.proto.experiment_pb2 import Definition, Settings
from brigand.proto.live_pb2 import RegisterRequest, SigningKey, Terms
from brigand.proto.stored_live_pb2 import SavedModel

if TYPE_CHECKING:
    from brigand.agent.live.decision_log import LogTarget

Folder = str | os.PathLike[str]


class SessionFactory:
    """Checks the arguments. Those of `options` that are None were left out."""

    def __init__(self, name: str, arms: Any, options: dict[str, Any], state: Folder | None) -> None:
        check_name(name)
        if not isinstance(state, str | os.PathLike | None) or (state is not None and Path(state).is_file()):
            raise InputError(f"state must be a folder, not {state!r:.80}")
        values, table = _listed(arms)
        if options["control"] is not None:
            control = normalize_name(name_of(options["control"]))
            options["control"] = next((arm for arm in table.names if normalize_name(arm) == control), control)
        spec = validated(Spec, options | {"live": True})
        self._definition = Definition(name=name, settings=complete_settings(spec, real=True))
        if arms is not None:
            self._definition = define(name, spec, table)
        self._given: Settings = given_settings(spec)
        self._arms, self._state, self._seed = ArmValues(values), state, spec.seed

    def with_server(self, server: ServerUrl, log: "LogTarget | None") -> ServerSession:
        definition = self._definition
        # Without a join URL it signs with a key of its own, which it gives to the server if one comes.
        key = own_key = secrets.token_bytes(24)
        with suppress(UnavailableError):
            key, own_key = token_key(resolve(server).secret), b""
        seed = Definition(name=definition.name, arms=definition.arms, settings=self._given, history=definition.history)
        register = RegisterRequest(seed=seed, token_key=own_key, create=bool(definition.arms))
        # Agents that share a server must not share a random stream, whatever their seeds.
        core = AgentCore(self._terms(key), self._arms, np.random.default_rng())
        core.has_server = core.shares = True
        return ServerSession(core, log, server, register, LocalState(self._state, definition.name, server))

    def alone(self, clock: Callable[[], float], log: "LogTarget | None") -> LocalSession:
        store = None if self._state is None else ModelStore(Path(self._state).absolute(), self._definition.name)
        if not (saved := store and store.load()):
            saved = SavedModel(terms=self._first_terms())
            with suppress(OSError):  # Saving will say why.
                saved = store.create(saved) if store else saved
        check_agrees(saved.terms.definition, self._given)
        terms = with_arms(saved.terms, self._definition.arms)
        core = AgentCore(terms, self._arms, np.random.default_rng(self._seed), saved.records)
        core.shares = store is not None
        return LocalSession(core, log, clock, store)

    def _first_terms(self) -> Terms:
        definition = self._definition
        if not definition.arms:
            raise InputError("an Agent with no server needs arms: give arms=, or the state= of one that had some")
        if definition.settings.family:
            from brigand.lab.home import local_prior

            definition.uid = secrets.randbits(63) + 1
            definition.prior.CopyFrom(local_prior(definition))
        return self._terms(secrets.token_bytes(24))

    def _terms(self, key: bytes) -> Terms:
        arms = range(len(self._definition.arms))
        return Terms(definition=self._definition, token_keys=[SigningKey(secret=key)], from_agents=arms)


def _listed(arms: Any) -> tuple[list[Any], ArmsTable]:
    """The values that `choose` is to return, and the arms as a table."""
    if isinstance(arms, os.PathLike) or is_table(arms):
        table, *others = read_arms(arms, needs_rates=False)
        if others:
            raise InputError(f"arms has {len(others) + 1} tasks, but an Agent serves one; give it the rows of one")
        return table.names, table
    if isinstance(arms, str | bytes) or not isinstance(arms, Iterable | None):
        raise InputError(f"arms must be a list of names, numbers or Enum members, not {arms!r:.80}")
    values = [] if arms is None else list(arms)
    return values, ArmsTable([name_of(value) for value in values])
