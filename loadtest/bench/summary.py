"""A run's figures as text: medians over the rounds, with their ranges."""

from collections.abc import Iterator, Sequence
from statistics import median

from loadtest.bench.measures import Measure
from loadtest.bench.rounds import Result


def summarise(results: Sequence[Result], measures: Sequence[Measure]) -> Iterator[str]:
    """Ratios are of the first target to each of the others, taken within each round."""
    first, *peers = results
    for measure in measures:
        yield f"CPU µs a {measure.unit}"
        for result in results:
            samples = result.samples[measure.name]
            rate = median(each.load.units / each.load_s for each in samples)
            reads = median(each.load.reads / each.load.units for each in samples)
            figures = _spread([each.cpu_us_per_unit for each in samples], places=1)
            yield _line(result.target, f"{figures:<26} {rate:,.0f} a second, {reads:.2f} client reads each")
        for peer in peers:
            pairs = zip(first.samples[measure.name], peer.samples[measure.name], strict=True)
            ratios = [ours.cpu_us_per_unit / theirs.cpu_us_per_unit for ours, theirs in pairs if theirs.cpu_s]
            figures = _spread(ratios, places=2) if ratios else "too short to measure"
            yield _line(f"{first.target} / {peer.target}", figures)
    yield "Peak resident MB, summed over the process tree"
    for result in results:
        yield _line(result.target, f"{result.peak_resident_bytes / 2**20:.0f}")
    yield "Every reply was checked."
    yield from (f"{result.target}: {result.verified}." for result in results if result.verified)


def _spread(values: Sequence[float], *, places: int) -> str:
    return f"{median(values):.{places}f} ({min(values):.{places}f} to {max(values):.{places}f})"


def _line(label: str, figures: str) -> str:
    return f"  {label:<24}{figures}"
