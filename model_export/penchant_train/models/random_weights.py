"""Models of any shape with random weights, for timing and for testing engines."""

from typing import Any

import torch

from penchant.bundles.bundle import Card, SignalSettings
from penchant.bundles.features import Feature
from penchant.catalogue.vocabulary import RESERVED, Vocabulary
from penchant.records.history import HistoryRule
from penchant.signals import EVENT_WINDOW
from penchant.signals.counters import SPANS
from penchant.signals.units import COUNT
from penchant_train.data.entities import Column, Entities
from penchant_train.models.embedding import INITIAL_SPREAD
from penchant_train.models.recipe import recipe_for
from penchant_train.models.scorer import Scorer

# The tutorial DIEN that speed is compared on.
REFERENCE: dict[str, Any] = {
    "history_length": 100,
    "width": 32,
    "state_width": 32,
    "user_width": 32,
    "attention": "mlp",
    "attention_layers": (80, 40),
    "head_layers": (128, 64),
    "products": False,
}
REFERENCE_ITEMS = 63_000
CATEGORIES = tuple(f"c{number}" for number in range(5))
CONTEXT = (
    Feature("device", "categorical", ("phone", "laptop")),
    Feature("hour", "numeric", knots=(0, 12, 23)),
)


def random_scorer(
    kind: str = "dien",
    *,
    seed: int = 0,
    items: int = 200,
    users: int = 20,
    context: bool = False,
    **choices: Any,
) -> Scorer:
    """Items are "i0", "i1", ..., in the categories "c0" to "c4" by turns. Users are "u0", "u1", ...

    Embeddings are large, because weights near zero hide swapped gates and other faults.
    """
    recipe = recipe_for(kind, **choices)
    card = Card(
        kind=kind,
        history=HistoryRule(recipe.history_length),
        labels="sampled",
        item_features=(Feature("category", "categorical", CATEGORIES),),
        context_features=CONTEXT if context else (),
    )
    if recipe.signals:  # as training on a log of clicks would set them
        window = max(EVENT_WINDOW, 2 * recipe.history_length)
        card.history = HistoryRule(recipe.history_length, window=window)
        card.step_behaviors, card.step_gaps = (), True
        card.signals = SignalSettings(floors=[[0] * SPANS] * 3)
    categories = Column.of([""] * RESERVED + [CATEGORIES[item % len(CATEGORIES)] for item in range(items)])
    catalogue = Entities(Vocabulary([f"i{item}" for item in range(items)]), {"category": categories})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        scorer = Scorer(recipe, card, catalogue, Entities(Vocabulary([f"u{user}" for user in range(users)])))
        # A taste holds the history's own vectors, so with products a seen item's logit is its squared length.
        spread = (
            (2 / recipe.width) ** 0.5 if recipe.products and kind in ("dien", "din") else recipe.width**-0.25
        )
        for module in scorer.modules():
            if isinstance(module, torch.nn.Embedding):
                module.weight *= spread / INITIAL_SPREAD
        scorer.prior.normal_(0, 0.3)
        if scorer.signals:
            scorer.signals.fit_grid(4 * torch.randn(100, COUNT).numpy())
    return scorer.eval()
