"""Which model answers a request that names none."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate

from penchant.api.settings import Settings
from penchant.errors import UserError


class Choice:
    """Fixed at start-up, so that a model published later never takes traffic by surprise."""

    def __init__(self, settings: Settings, served: Collection[str]) -> None:
        weights = dict(sorted(settings.split_weights().items()))
        named = {
            "--split": weights,
            "--default-model": [settings.default_model],
            "--shadow": [settings.shadow],
        }
        for flag, names in named.items():
            for name in names:
                if name and name not in served:
                    raise UserError(f"{flag} names {name!r}, but the models are: {', '.join(served)}")
        live = [name for name in served if name != settings.shadow]
        default = settings.default_model or (
            live[0] if len(live) == 1 else "dien" if "dien" in live else None
        )
        if not weights and default:
            weights = {default: 1}
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._names = list(self.shares)
        self._bounds = list(accumulate(self.shares.values()))[:-1]

    def model_for(self, user_id: str) -> str | None:
        """The same for a user in every process."""
        if not self._bounds:
            return self._names[0] if self._names else None
        digest = hashlib.blake2b(user_id.encode(), digest_size=8, person=b"penchant-split").digest()
        return self._names[bisect_right(self._bounds, int.from_bytes(digest) / 2**64)]
