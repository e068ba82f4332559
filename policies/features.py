"""Things that a request asks for and some backends cannot do."""

from typing import Literal

Feature = Literal["seeded-sampling", "penalties", "logit-bias", "min-p", "token-filters"]

NO_FEATURES: frozenset[Feature] = frozenset()
