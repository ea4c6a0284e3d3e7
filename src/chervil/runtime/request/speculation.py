"""What runs have shown of the values that a graph speculates on, such as an axis that is computed from data."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from chervil.errors import UnsupportedError
from chervil.formats.model import MAX_CASES
from chervil.ir.graph import CheckFailed, describe_origin

# The values that each site has had, the latest last.
Observed: TypeAlias = Mapping[str, tuple[int, ...]]


def merged(observations: Iterable[Mapping[str, Sequence[int]]]) -> Observed:
    """A site keeps its latest values, so that a plan stays small."""
    values: dict[str, list[int]] = {}
    for observed in observations:
        for site, more in observed.items():
            values[site] = [*(value for value in values.get(site, ()) if value not in more), *more]
    return {site: tuple(kept[-MAX_CASES:]) for site, kept in values.items()}


def observations_after(failure: CheckFailed, observed: Observed, has_run: bool, misses: Counter[str]) -> Observed:
    """What the next plan must know. `misses` counts the failures of one run at each site."""
    check = failure.check
    misses[check.site] += 1
    if misses[check.site] > MAX_CASES:
        problem = f"{check.what} depends on data, and takes more values in one run than a plan can hold"
        raise UnsupportedError(f"{describe_origin(check.origin)}: {problem}") from None
    guess = [failure.right] if has_run and check.site not in observed and check.relation == "equals" else []
    return {check.site: (*guess, failure.left)}
