"""Which model answers a request that names none."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from penchant.bundles.repository import at_hand, model_names
from penchant.bundles.repository.layout import address
from penchant.errors import UserError
from penchant.serving.settings import Settings


def with_default_model(settings: Settings) -> Settings:
    """Settled once, by the folders: neither a model published later nor a damaged one moves the traffic."""
    if settings.default_model or settings.split:
        return settings
    names = [name for name in model_names(at_hand(settings.models)) if name != settings.shadow]
    return replace(settings, default_model=names[0] if len(names) == 1 else "dien" if "dien" in names else "")


class TrafficSplit:
    def __init__(self, settings: Settings, served: Collection[str]) -> None:
        default = settings.default_model
        weights = {default: 1.0} if default else dict(sorted(settings.split_weights().items()))
        for name in filter(None, [*weights, settings.shadow]):
            if name not in served:
                flag = "--shadow" if name not in weights else "--default-model" if default else "--split"
                raise UserError(
                    f"there is no sound version of {name!r} in {address(settings.models)}. "
                    f"Publish one, or give {flag} one of: {', '.join(served)}"
                )
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._names = list(self.shares)
        self._bounds = list(accumulate(self.shares.values()))[:-1]

    def model_for(self, user_id: str) -> str | None:
        """The same for a user in every process."""
        if not self._bounds:
            return self._names[0] if self._names else None
        digest = hashlib.blake2b(user_id.encode(), digest_size=8, person=b"penchant-split").digest()
        return self._names[bisect_right(self._bounds, int.from_bytes(digest) / 2**64)]
