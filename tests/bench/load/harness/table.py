"""The rows of the table that the benchmark prints."""
import math
from dataclasses import dataclass

HEADING = "| Shape | Measure | lapstrake | Baseline | Limit | Result |\n|---|---|---|---|---|---|"


class Unmeasured(float):
    """A figure that is past every limit, with the words that stand in for it."""

    def __new__(cls, words):
        figure = super().__new__(cls, math.inf)
        figure.words = words
        return figure


@dataclass
class Row:
    """One figure and its limit. `form` formats the figures and the limit, and `note` follows our figure."""
    measure: str
    ours: float
    limit: float
    form: str = "{:,.0f}"
    baseline: float | None = None
    note: str = ""
    at_least: bool = False

    @property
    def passed(self):
        if not (math.isfinite(self.ours) and math.isfinite(self.limit)):
            return False
        return self.ours >= self.limit if self.at_least else self.ours <= self.limit

    def show(self, figure):
        if figure is None:
            return ""
        return self.form.format(figure) if math.isfinite(figure) else getattr(figure, "words", "unknown")

    def markdown(self, shape):
        ours = self.show(self.ours) + (f" ({self.note})" if self.note else "")
        limit = ("at least " if self.at_least else "") + self.show(self.limit)
        cells = f"`{shape}`", self.measure, ours, self.show(self.baseline), limit, "pass" if self.passed else "FAIL"
        return f"| {' | '.join(cells)} |"


SECONDS = "{:.2f} s"
