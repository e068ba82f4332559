"""Money is integer nano-dollars. A name that holds some ends in `_nano`."""

from decimal import Decimal

NANO_PER_USD = 1_000_000_000


def nano_from_usd(usd: Decimal) -> int:
    """Convert exactly. Raises ValueError for an amount that nano-dollars cannot hold."""
    if not usd.is_finite():
        raise ValueError(f"{usd} is not an amount of dollars")
    numerator, denominator = usd.as_integer_ratio()
    nano, remainder = divmod(numerator * NANO_PER_USD, denominator)
    if remainder:
        raise ValueError(f"{usd} has more than nine decimal places")
    return nano


def format_usd(nano: int) -> str:
    """A decimal string of dollars, exact to nine places."""
    dollars, fraction = divmod(abs(nano), NANO_PER_USD)
    return f"{'-' if nano < 0 else ''}{dollars}.{fraction:09d}"


def divide_rounded(numerator: int, denominator: int) -> int:
    """Integer division that rounds halves up."""
    return (2 * numerator + denominator) // (2 * denominator)
