"""An invoice, once it has been read."""

from dataclasses import dataclass

from msgspec import Struct


class InvoiceLine(Struct, frozen=True, gc=False):
    line: int  # in the file
    label: str
    amount_nano: int
    names: tuple[str, ...]  # the cells that might name a resource


@dataclass(frozen=True)
class Invoice:
    """Its lines add up to its total exactly. An invoice that is only an amount has none."""

    total_nano: int
    lines: tuple[InvoiceLine, ...] = ()
    sha256: str | None = None  # of the file
    notes: tuple[str, ...] = ()  # what was decided while reading, as sentences
