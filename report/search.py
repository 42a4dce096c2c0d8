"""What is shown of a search."""

from brigand.report.rounds import RoundsView


class SearchView(RoundsView):
    pass
