"""What is shown of an experiment's contexts. Each function gives nothing for a result that has none."""

from collections.abc import Iterator

from brigand.common.results import Result
from brigand.report.view import Row, Section, Table
from brigand.report.wording import clipped, estimate

FEATURES_NAMED, KINDS_NAMED = 5, 4


def _visitor(kind: Row) -> str:
    return ", ".join(
        f"no {clipped(name)}" if value is None else f"{clipped(name)} = {clipped(value)}"
        for name, value in kind["features"].items()
    )


def _features(context: Row) -> str:
    names = [clipped(name) for name in context["features"]]
    more = f" and {len(names) - FEATURES_NAMED} more" if len(names) > FEATURES_NAMED else ""
    return ", ".join(names[:FEATURES_NAMED]) + more


def _gain(context: Row) -> str:
    gain, interval = estimate(context["gain"]["estimate"], context["gain"]["interval"])
    return (
        f"{gain} a decision (95% interval {interval}) over the best single arm, {clipped(context['best_single_arm'])}"
    )


def answer(result: Result) -> str | None:
    """The first sentence, if no one arm is best for everybody."""
    context = result.get("context")
    if not context or not context["features"] or result.winner:
        return None
    return f"The best arm depends on {_features(context)}. Choosing by context gains {_gain(context)}."


def figures(result: Result) -> Iterator[tuple[str, str]]:
    if context := result.get("context"):
        if not context["features"]:
            yield "context", "no feature has been shown to change which arm is best"
        for kind in context["kinds"][:KINDS_NAMED]:
            yield "visitors", f"{_visitor(kind)} ({kind['share']:.0%}): {clipped(kind['arm'])} leads"


def sections(result: Result) -> Iterator[Section]:
    context = result.get("context")
    if not context or not context["features"]:
        return
    rows = [(_visitor(kind), kind["arm"], f"{kind['share']:.1%}", f"{kind['mean']:.3g}") for kind in context["kinds"]]
    note = f"Choosing by context gains {_gain(context)}. The arms' table shows each as if every visitor got it."
    yield Section("Visitors", note, table=Table(("kind of visitor", "leading arm", "share", "its mean"), rows, 2))
    worths = [(name, f"{worth:.3g}") for name, worth in context["features"].items()]
    note = "A feature's worth is how much worse a decision would be if it were given another visitor's value."
    yield Section("Features that matter", note, table=Table(("feature", "worth"), worths))


def tables(result: Result) -> dict[str, list[Row]]:
    kinds = result.get("context", {}).get("kinds")
    if not kinds:
        return {}
    return {
        "contexts": [{"visitor": _visitor(k), "share": k["share"], "arm": k["arm"], "mean": k["mean"]} for k in kinds]
    }
