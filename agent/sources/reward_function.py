"""The user's reward function, called the way its signature asks: plain or async, with or without the pull."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from brigand.common.errors import InputError
from brigand.common.plugins import one_line
from brigand.proto.experiment_pb2 import Definition


@dataclass(frozen=True, slots=True)
class Pull:
    """What a reward function gets as its second argument, if it takes one."""

    arm: str
    columns: Mapping[str, str]  # The arm's other cells in the arms table, as typed.
    index: int  # No other call in the experiment has it.


class RewardFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        self._takes_pull = True
        # A second parameter that has a default is the function's own affair, unless it is named for the pull.
        if "pull" in signature.parameters and _accepts(signature, "arm", pull=None):
            self._function = lambda arm, pull: function(arm, pull=pull)
        elif _accepts(signature, "arm"):
            self._takes_pull = False
        elif not _accepts(signature, "arm", "pull"):
            raise InputError(f"a reward function takes (arm) or (arm, pull), not {signature}")

    def start(self, definition: Definition, arm: int, index: int) -> Any:
        """What it returns or, if it is async, a concurrent Future for that."""
        name = definition.arms[arm]
        if self._takes_pull:
            columns = {column.name: column.cells[arm] for column in definition.columns}
            outcome = self._function(name, Pull(name, columns, index))
        else:
            outcome = self._function(name)
        if not inspect.isawaitable(outcome):
            return outcome
        with _STARTING_LOOP:
            return asyncio.run_coroutine_threadsafe(_awaited(outcome), _event_loop())


def _accepts(signature: inspect.Signature, *arguments: object, **keywords: object) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


async def _awaited(outcome: Awaitable[Any]) -> Any:
    try:
        return await outcome
    except (SystemExit, KeyboardInterrupt) as error:
        # These two would end the loop, and with it every other call.
        raise RuntimeError(one_line(error)) from error


_STARTING_LOOP = threading.Lock()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all async calls of the process, so that clients bound to a loop can be shared between them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="brigand-async", daemon=True).start()
    return loop
