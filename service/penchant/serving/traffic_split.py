"""Which model answers a request that names none, and which test that makes the page a part of."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from penchant.bundles.repository import at_hand, model_names
from penchant.bundles.repository.layout import address
from penchant.errors import UserError
from penchant.serving.settings import Settings

LONGEST_TEST_NAME = 256  # what a caller may post back with an impression


class Assignment(NamedTuple):
    """What a page records of the A/B test that it was in."""

    test: str | None = None
    arm: str | None = None
    traffic_share: float | None = None


def shares_of(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: weight / sum(weights.values()) for name, weight in sorted(weights.items())}


def name_of_test(shares: Mapping[str, float]) -> str | None:
    """The split in percent, so that the same split again resumes its test. None if one model has it all."""
    arms = [f"{name}={100 * share:g}" for name, share in shares.items() if share]
    name = ",".join(arms)
    if len(name) > LONGEST_TEST_NAME:
        name = f"{name[:200]}...{hashlib.blake2b(name.encode(), digest_size=8).hexdigest()}"
    return name if len(arms) > 1 else None


def with_default_model(settings: Settings) -> Settings:
    """Settled once, by the folders: neither a model published later nor a damaged one moves the traffic."""
    if settings.default_model or settings.split:
        return settings
    names = [name for name in model_names(at_hand(settings.models)) if name != settings.shadow]
    return replace(settings, default_model=names[0] if len(names) == 1 else "dien" if "dien" in names else "")


class TrafficSplit:
    def __init__(self, settings: Settings, served: Collection[str]) -> None:
        default = settings.default_model
        weights = {default: 1.0} if default else settings.split_weights()
        for name in filter(None, [*weights, settings.shadow]):
            if name not in served:
                flag = "--shadow" if name not in weights else "--default-model" if default else "--split"
                raise UserError(
                    f"there is no sound version of {name!r} in {address(settings.models)}. "
                    f"Publish one, or give {flag} one of: {', '.join(served)}"
                )
        self.shares = shares_of(weights)
        self.test = name_of_test(self.shares)
        self._names = list(self.shares)
        self._bounds = list(accumulate(self.shares.values()))[:-1]
        self._assignments = {
            name: Assignment(self.test, self.test and name, share) for name, share in self.shares.items()
        }

    def model_for(self, user_id: str) -> str | None:
        """The same for a user in every process."""
        if not self._bounds:
            return self._names[0] if self._names else None
        digest = hashlib.blake2b(user_id.encode(), digest_size=8, person=b"penchant-split").digest()
        return self._names[bisect_right(self._bounds, int.from_bytes(digest) / 2**64)]

    def assignment(self, model: str | None, test: str | None = None, arm: str | None = None) -> Assignment:
        """model: the one that this split gave, if it gave one. A caller's own test and arm come first."""
        if test is not None:
            return Assignment(test, arm, self.shares.get(arm or "") if test == self.test else None)
        return self._assignments[model] if model else Assignment()
