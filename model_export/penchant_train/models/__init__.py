"""The networks, by kind. They see vectors only: `penchant_train.models.scorer` turns ids into those."""

from collections.abc import Callable

from penchant_train.models.dien import Dien, Din
from penchant_train.models.network import Network
from penchant_train.models.recipe import Recipe
from penchant_train.models.rtcn import Rtcn
from penchant_train.models.shallow import Shallow


def build_network(recipe: Recipe, profile_width: int) -> Network:
    kinds: dict[str, Callable[[Recipe, int], Network]] = {"dien": Dien, "din": Din, "rtcn": Rtcn}
    return kinds.get(recipe.kind, Shallow)(recipe, profile_width)
