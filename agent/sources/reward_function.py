"""The user's reward function, called the way its signature asks: plain or async, with or without the pull."""

import asyncio
import inspect
import json
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from brigand.common.errors import InputError
from brigand.common.plugins import one_line
from brigand.common.spec.tables.text import normalize_name
from brigand.proto.experiment_pb2 import Definition

# A traceback leaves out the frames of these folders, and shows at most this many of the last others.
_OUR_FOLDERS = (str(Path(__file__).parent), str(Path(futures.__file__).parent))
FRAMES_SHOWN = 12
_LOW_BITS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Pull:
    """What a reward function gets as its second argument, if it takes one."""

    arm: Any
    columns: Mapping[str, str]  # The arm's other cells in the arms table, as typed.
    index: int  # No other call in the experiment has it.
    case: Any = None  # A row or item of the cases, if there are any.


class Caller(Protocol):
    def start(self, arm: int, case: int, serial: int) -> Any:
        """The reward or, for an async function, a concurrent Future for it."""

    def label(self, arm: int, case: int) -> str: ...


class RewardFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.call = function
        signature = inspect.signature(function)
        self.takes_pull = True
        # A second parameter that has a default is the function's own affair, unless it is named for the pull.
        if "pull" in signature.parameters and _accepts(signature, "arm", pull=None):
            self.call = lambda arm, pull: function(arm, pull=pull)
        elif _accepts(signature, "arm"):
            self.takes_pull = False
        elif not _accepts(signature, "arm", "pull"):
            raise InputError(f"a reward function takes (arm) or (arm, pull), not {signature}")

    def check_sees_cases(self) -> None:
        if not self.takes_pull:
            raise InputError("with cases, a reward function must take (arm, pull), and find its case in pull.case")


class FunctionCaller:
    """`arms`, by name, and `cases` are as the user gave them in Python. Without them the definition's are used."""

    def __init__(
        self, function: RewardFunction, definition: Definition, arms: Mapping[str, Any], cases: Sequence[Any] | None
    ) -> None:
        self._function, self._definition, self._cases = function, definition, cases
        given = {normalize_name(name): arm for name, arm in arms.items()}
        self._arms = [given.get(normalize_name(name), name) for name in definition.arms] if given else definition.arms
        self._columns = [(column.name, column.cells) for column in definition.columns]
        self._seed = definition.settings.seed
        if definition.cases.names:
            function.check_sees_cases()
            if cases is None and not (definition.cases.rows or definition.cases.recorded.arms):
                raise InputError(f"the cases of {definition.name} are not JSON, so only its own run has them")

    def start(self, arm: int, case: int, serial: int) -> Any:
        value = self._arms[arm]
        if self._function.takes_pull:
            columns = {title: cells[arm] for title, cells in self._columns}
            outcome = self._function.call(value, Pull(value, columns, index_of(serial, self._seed), self._case(case)))
        else:
            outcome = self._function.call(value)
        if isinstance(outcome, float | int) or not inspect.isawaitable(outcome):
            return outcome
        with _STARTING_LOOP:
            return asyncio.run_coroutine_threadsafe(_awaited(outcome), _event_loop())

    def _case(self, case: int) -> Any:
        if case < 0:
            return None
        if self._cases is not None:
            return self._cases[case]
        cases = self._definition.cases
        return json.loads(cases.rows[case]) if cases.rows else cases.names[case]

    def label(self, arm: int, case: int) -> str:
        definition = self._definition
        return f"{definition.arms[arm]!r:.80}" + (f", case {definition.cases.names[case]:.80}" if case >= 0 else "")


def index_of(serial: int, seed: int) -> int:
    """Serials follow the order of the arms, so `serial % 4` could be the same for all of an arm's calls.

    Each step here is one to one on the low 31 bits, so indexes stay unique, and small enough for any seed.
    """
    low = (serial + seed * 0x9E3779B1) & _LOW_BITS
    for odd in (0x2C1B3C6D, 0x297A2D39):
        low = ((low ^ low >> 15) * odd) & _LOW_BITS
    return serial & ~_LOW_BITS | low ^ low >> 16


def describe(error: BaseException) -> tuple[str, str, str]:
    """A failure's cause in one line; its kind, which is its type and place; and its traceback."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_OUR_FOLDERS)]
    if isinstance(error, InputError) or (isinstance(error, TimeoutError) and not frames):
        cause = one_line(error).partition(": ")[2]
        return cause, type(error).__name__, cause
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    # The first frame is the user's own, however deep in a library the last is.
    shown = frames[:1] + frames[1:][-FRAMES_SHOWN:]
    trace = "".join(traceback.format_list(shown)) + one_line(error)
    if origin := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        trace += f"\nIt followed {one_line(origin)}"
    return one_line(error), ascii((type(error).__name__, place)), trace.encode(errors="replace").decode()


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
