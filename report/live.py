"""What is shown of live traffic."""

from brigand.report.view import Row, View


class LiveView(View):
    def arm_row(self, arm: str) -> Row:
        return super().arm_row(arm) | {"decisions": self.result.decisions[arm]}
