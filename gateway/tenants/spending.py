"""Each tenant's fares since a given time, with none missed or counted twice while requests keep ending.

Reading the ledger takes a while, and a request that ends meanwhile may or may not be in the answer. So the
ledger is asked only about requests that started before a cut, all of which have ended, and this process
remembers its own fares from the cut on.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable

from gateway.ledger.grid import ROLLUP_US, SLICE_US, ceil_to, floor_to
from policies.errors import FareboxError

ReadFares = Callable[[int, int | None], Awaitable[dict[str, int]]]  # since_us, until_us
FaresByStart = dict[int, dict[str, int]]  # by the start of a period, then by tenant

_READ_LIMIT_S = 60.0


class Spending:
    def __init__(self, read_fares: ReadFares, now_us: int) -> None:
        self._read_fares = read_fares
        self._cut_us = ceil_to(now_us, SLICE_US)  # reports take whole seconds
        self._recent: defaultdict[int, Counter[str]] = defaultdict(Counter)  # by quarter of an hour
        self._reads = 0

    def add(self, tenant: str, start_us: int, fare_nano: int) -> None:
        """As in reports, a fare belongs to the time when its request started."""
        if start_us >= self._cut_us:
            self._recent[start_us - start_us % ROLLUP_US][tenant] += fare_nano

    def recent_nano(self, tenant: str, since_us: int) -> int:
        """All that is remembered from `since_us` on, which is the start of a day somewhere."""
        return sum(fares[tenant] for start_us, fares in self._recent.items() if start_us >= since_us)

    async def earlier(self, starts_us: Iterable[int], is_serving: bool) -> FaresByStart:
        """What `recent_nano` lacks for each start; add the two before the next await. Raises FareboxError."""
        # Before the first request there is nothing to cut off, and whole rollups are quicker to read.
        until_us = self._cut_us if is_serving else None
        self._reads += 1
        try:
            async with asyncio.timeout(_READ_LIMIT_S):
                found: FaresByStart = {since_us: {} for since_us in starts_us}
                for since_us in found:
                    if since_us < self._cut_us:
                        found[since_us] = await self._read_fares(since_us, until_us)
                return found
        except TimeoutError:
            raise FareboxError("reading the ledger took too long") from None
        finally:
            self._reads -= 1

    def forget(self, oldest_running_us: int, now_us: int) -> None:
        """Move the cut on. It stays a quarter of an hour back, for requests that are still being read."""
        cut_us = floor_to(min(oldest_running_us, now_us - ROLLUP_US), ROLLUP_US)
        if cut_us > self._cut_us and not self._reads:
            self._cut_us = cut_us
            for start_us in [each for each in self._recent if each < cut_us]:
                del self._recent[start_us]
