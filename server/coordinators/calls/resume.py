"""Starting an experiment again with the calls that it has stored, so that none is paid for twice.

A search simply goes on from them. Any other algorithm starts afresh with the same seed, and its pulls are answered
from the stored calls until those run out.
"""

from typing import Any

from brigand.common.algorithms.registry import is_search
from brigand.common.errors import ConflictError
from brigand.common.spec.tables.text import normalize_name
from brigand.common.stats.packing import pack_rows
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.families_pb2 import Prior
from brigand.proto.search_pb2 import CallsState
from brigand.proto.stored_pb2 import Run
from brigand.server.coordinators.calls.coordinator import CallsCoordinator
from brigand.server.coordinators.calls.log import REUSE


def obstacle(old: Definition, new: Definition) -> str:
    """Why the calls that were made for `old` would not hold for `new`, if they would not."""
    for key in ("reward", "reward_range", "family"):
        if getattr(old.settings, key) != getattr(new.settings, key):
            return f"its {key} was {getattr(old.settings, key) or None}"
    if old.cases.digest != new.cases.digest:
        return "its cases were different" if old.cases.digest else "it had no cases"
    places = {normalize_name(arm): place for place, arm in enumerate(new.arms)}
    if gone := [arm for arm in old.arms if normalize_name(arm) not in places]:
        return f"it had the arm {gone[0]!r:.80}, and arms can only be added"
    columns = {column.name: column.cells for column in new.columns}
    for column in old.columns:
        for arm, cell in zip(old.arms, column.cells, strict=True):
            if column.name not in columns or columns[column.name][places[normalize_name(arm)]] != cell:
                return f"the {column.name} of {arm!r:.80} was different; add the new one under a new name"
    return ""


def resumed(old: CallsCoordinator, sent: Definition) -> tuple[Definition, dict[str, bytes]]:
    """The definition and records of the experiment that takes the place of `old`."""
    # Format 1 stored only sums. A search can go on from those, but no other algorithm can start again from them.
    summed = old.real and old.pulls > old.log.calls - len(old.log.causes)
    searches = [is_search(each.settings) for each in (old.definition, sent)]
    why = obstacle(old.definition, sent)
    if summed and not all(searches):
        why = "its calls were not stored one by one; start its agents again, and it goes on"
    if why:
        raise ConflictError(f"{sent.name} cannot be resumed, since {why}")
    definition = _with_old_arms_first(old.definition, sent)
    definition.uid, definition.settings.seed = old.definition.uid, old.settings.seed
    definition.prior.CopyFrom(old.definition.prior)
    if definition.prior.means and len(definition.arms) > len(old.definition.arms):
        prior, note = old.definition.prior, "The prior is flat: the family's was for fewer arms."
        definition.prior.CopyFrom(Prior(note=note, epoch=prior.epoch, asked_at=prior.asked_at))

    # A row of reuse served only the run that is now replaced.
    log = old.log.without(REUSE)
    state = CallsState(next_serial=old.dispatcher.next_serial, first_row=len(log), rewarded=len(log.rewarded()))
    run = Run(real=old.run.real, failed_calls=old.run.failed_calls, last_failure=old.run.last_failure)
    records = {key: log.page(number) for number, key in enumerate(log.page_keys())}
    records |= {"definition": definition.SerializeToString(), "run": run.SerializeToString()}
    records["calls/state"] = state.SerializeToString()
    if summed:
        records["totals"] = pack_rows(old.stored_totals.padded(len(definition.arms)).rows)
    return definition, records


def _with_old_arms_first(old: Definition, new: Definition) -> Definition:
    """Stored calls name arms by their numbers, which must therefore stay."""
    places = {normalize_name(arm): place for place, arm in enumerate(new.arms)}
    order = [places.pop(normalize_name(arm)) for arm in old.arms]
    order += places.values()
    definition = Definition()
    definition.CopyFrom(new)
    by_arm: list[Any] = [
        definition.arms,
        definition.means,
        definition.sds,
        *(each.cells for each in definition.columns),
    ]
    for values in by_arm:
        if before := list(values):
            values[:] = [before[place] for place in order]
    numbers = {place: number for number, place in enumerate(order)}
    if recorded := definition.cases.recorded.arms:
        recorded[:] = [numbers[arm] for arm in recorded]
    return definition
