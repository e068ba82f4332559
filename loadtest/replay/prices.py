"""What each request of a run cost."""

from decimal import Decimal
from typing import NamedTuple

from gateway.runs.records import Result
from policies.errors import InputError
from policies.money import divide_rounded, nano_from_usd
from policies.profile import Shape
from policies.tariff import NS_PER_HOUR, TokenPrices

_MAX_USD = 1_000_000
_TOKEN_PRICES = "--usd-per-million-tokens"


class Prices(NamedTuple):
    hourly_nano: int | None = None
    tokens: TokenPrices | None = None

    def nano_for(self, result: Result, share_s: float, fare_header: bytes | None) -> int | None:
        """`share_s` is its time in flight, each instant divided among all that were in flight."""
        if self.hourly_nano is not None:
            return self.rent_nano(share_s)
        if self.tokens is not None:
            if result.input_tokens is None:
                return None
            cached_tokens = min(result.cached_tokens or 0, result.input_tokens)
            return self.tokens.charge_nano(
                Shape(result.input_tokens, result.output_tokens or 0, cached_tokens)
            )
        return None if fare_header is None else _nano(fare_header.decode("latin-1"))

    def rent_nano(self, duration_s: float) -> int | None:
        if self.hourly_nano is None:
            return None
        return divide_rounded(self.hourly_nano * round(duration_s * 1e9), NS_PER_HOUR)


def read_prices(per_hour: str | None, per_million_tokens: str | None) -> Prices:
    if per_hour is not None and per_million_tokens is not None:
        raise InputError(f"--usd-per-hour and {_TOKEN_PRICES} cannot be combined; keep one")
    if per_hour is not None:
        if (hourly_nano := _nano(per_hour)) is None:
            raise InputError("--usd-per-hour: must be an amount of dollars, such as 7.98")
        return Prices(hourly_nano=hourly_nano)
    if per_million_tokens is None:
        return Prices()
    written = per_million_tokens.split("/")
    amounts = [nano for each in written if (nano := _nano(each)) is not None]
    if len(amounts) != len(written) or len(amounts) not in (2, 3):
        raise InputError(f"{_TOKEN_PRICES}: must be INPUT/OUTPUT or INPUT/OUTPUT/CACHED, such as 0.14/0.28")
    input_nano, output_nano, cached_input_nano = [*amounts, amounts[0]][:3]
    return Prices(tokens=TokenPrices(input_nano, cached_input_nano, output_nano))


def _nano(text: str) -> int | None:
    try:
        usd = Decimal(text.strip().removeprefix("$"))
        return nano_from_usd(usd) if 0 <= usd <= _MAX_USD and usd == round(usd, 9) else None
    except (ValueError, ArithmeticError):
        return None
