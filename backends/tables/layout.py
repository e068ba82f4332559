"""The columns by which a kind of table is recognised."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    name: str  # for messages
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def find_in(self, headings: Iterable[str]) -> dict[str, list[int]]:
        """The positions of those of its columns that are among the headings."""
        columns = {essence(column): column for column in (*self.required, *self.optional)}
        found: dict[str, list[int]] = {}
        for position, heading in enumerate(headings):
            if column := columns.get(essence(heading)):
                found.setdefault(column, []).append(position)
        return found

    def missing_from(self, headings: Iterable[str]) -> list[str]:
        found = self.find_in(headings)
        return [column for column in self.required if column not in found]


def nearest_layout(headings: Sequence[str], layouts: Sequence[Layout]) -> tuple[Layout, int]:
    """The first complete layout, else the one with most of its required columns; and how many it has."""
    fits = [(layout, len(layout.missing_from(headings))) for layout in layouts]
    layout, missing = max(fits, key=lambda fit: (not fit[1], len(fit[0].required) - fit[1]))
    return layout, len(layout.required) - missing


def essence(heading: str) -> str:
    """`Input Tokens`, `input_tokens` and `inputTokens` are one name."""
    return re.sub(r"[\W_]+", "", heading).casefold()
