"""Which view shows a result."""

from brigand.common.results import Result
from brigand.report.live import LiveView
from brigand.report.rounds import RoundsView
from brigand.report.search import SearchView
from brigand.report.view import View
from brigand.report.wording import is_search


def view_of(result: Result) -> View:
    return (LiveView if result.spec.get("live") else SearchView if is_search(result) else RoundsView)(result)
