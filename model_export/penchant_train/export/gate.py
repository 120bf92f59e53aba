"""Whether a new version may take the serving one's place."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from penchant.bundles.bundle import MANIFEST, Bundle, Card, HeadToHead, Manifest, Verdict
from penchant.bundles.features import FIRST_VALUE
from penchant.bundles.repository import fetch_version, pinned_version, wanted_versions
from penchant.bundles.repository.layout import address, folder_of, is_held
from penchant.bundles.repository.storage import storage_of
from penchant.errors import BundleError, VersionHeld
from penchant.records.feedback import CLICK

STANDARD_ERRORS = 2.5  # a smaller difference in AUC counts as sampling noise
TRAINING_NOISE = 0.005  # the AUC by which two trainings on the same log may differ
VAGUE = 0.025  # a comparison with a greater standard error cannot clear a version alone
LEAST_LEAD = 1 / 3  # a new version must keep this share of the serving one's AUC above 0.5
LEAST_LEVEL = 2 / 3  # and this share of its mean score
MEANINGS = {"impressions": "click rates", "sampled": "ranks only", "imported": "an imported model's"}


class Serving(NamedTuple):
    version: int
    bundle: Bundle


def serving_version(folder: Path) -> Serving | None:
    """The pinned or newest sound version. With a bad pin, servers most likely still have the newest."""
    wanted = (wanted_versions(folder, pin) for pin in (pinned_version(folder), None))
    for version in itertools.chain(*wanted):
        with suppress(BundleError):
            return Serving(version, Bundle(fetch_version(folder, version)))
    return None


def decide(card: Card, serving: Serving | None, force: bool) -> Verdict:
    """Training leaves what it found of the model's quality in `card.verdict`, and so in the checkpoint."""
    against = serving.version if serving else None
    if force or not serving:
        return Verdict(outcome="forced" if force else "passed", against=against)
    old, found = serving.bundle.manifest, card.verdict or Verdict(outcome="passed")
    reasons = [*changes_of_meaning(card, old), *lost_features(card, old), *found.reasons]
    # Its figures hold only against the version that it was compared with.
    figures = found if found.against == against else Verdict(outcome="passed", against=against)
    return figures.model_copy(update={"outcome": "held" if reasons else "passed", "reasons": tuple(reasons)})


def changes_of_meaning(new: Card, old: Card) -> Iterator[str]:
    if new.labels != old.labels:
        yield f"its scores are {MEANINGS[new.labels]}, where they were {MEANINGS[old.labels]}"
    elif new.popularity_prior != old.popularity_prior:
        yield f"its scores {'take in' if new.popularity_prior else 'leave out'} popularity, unlike before"
    now, before = _predicted(new, old), _predicted(old, new)
    if now != before:
        yield f"it predicts {now}, where that was {before}"


def _predicted(card: Card, other: Card) -> str:
    if card.target:
        return card.target
    if card.feedback and other.feedback:  # an older model does not say which behaviours were its clicks
        return " or ".join(sorted({*(card.predicted_behaviors or ()), CLICK} - {""}))
    return " or ".join(sorted(card.history.behaviors or ())) or CLICK


def lost_features(new: Card, old: Card) -> Iterator[str]:
    """A column that has become blank is lost too."""
    yield from (f"it has lost the goal {goal}" for goal in old.goals if goal not in new.goals)
    for what, features in old.features.items():
        kept = {feature.name: feature for feature in new.features[what]}
        for feature in features:
            now = kept.get(feature.name)
            if now is None or now.size == FIRST_VALUE < feature.size:
                yield f"it has lost the {what} feature {feature.name}"


def shortfalls(new: Card, old: Card, comparison: HeadToHead | None, error: float) -> Iterator[str]:
    """How a newly trained model is worse. error: the standard error of its validation AUC"""
    if comparison and (lower := list(lower_auc("AUC", comparison))):
        yield from lower
        return
    compared = comparison is not None and comparison.standard_error < VAGUE
    if not compared and new.rows and old.rows and 2 * new.rows < old.rows:
        yield f"its log has {new.rows:,} rows, under half of the {old.rows:,} before"
    yield from itertools.islice(_losses_to_baselines(new.metrics, old.metrics, error, compared), 1)


def lower_auc(figure: str, comparison: HeadToHead) -> Iterator[str]:
    noise = TRAINING_NOISE + STANDARD_ERRORS * comparison.standard_error
    if comparison.auc < comparison.serving_auc - noise:
        yield (
            f"its {figure} on {comparison.rows:,} later rows is {comparison.auc:.3f} against "
            f"{comparison.serving_auc:.3f}, and noise explains at most {noise:.3f}"
        )


def lower_level(outcome: str, new: float, old: float, showings: float) -> Iterator[str]:
    """new, old: the mean chances on the same pages; showings: how many the new one was calibrated on"""
    noise = STANDARD_ERRORS * math.sqrt(2 * old / showings)
    if new < min(LEAST_LEVEL * old, old - noise):
        yield (
            f"its {outcome} scores on the same pages have fallen by {1 - new / old:.0%}, from {old:.3g} to "
            f"{new:.3g}. Check that no {outcome} events are being lost"
        )


def _losses_to_baselines(
    new: dict[str, float], old: dict[str, float], error: float, compared: bool
) -> Iterator[str]:
    noise = TRAINING_NOISE + STANDARD_ERRORS * error
    for name, figure in (("auc", "AUC"), ("page_auc", "AUC within pages")):
        if name not in new or name not in old:
            continue
        # A comparison cannot see this: on spoilt labels, the serving version does no better.
        if new[name] - 0.5 < LEAST_LEAD * (old[name] - 0.5) and new[name] < old[name] - 2**0.5 * noise:
            yield f"its validation {figure} has fallen from {old[name]:.3f} to {new[name]:.3f}, near chance"
        now, before = new.get(f"baseline_{name}", 0.5), old.get(f"baseline_{name}", 0.5)
        if not compared and old[name] > before and new[name] < now - noise:
            yield f"its validation {figure} of {new[name]:.3f} loses to a simple baseline's {now:.3f}"


def verdict_in(bundle: Path) -> Verdict | None:
    return Manifest.model_validate_json(storage_of(bundle).read(bundle / MANIFEST)).verdict


def raise_if_held(bundle: Path) -> None:
    if is_held(bundle) and (verdict := verdict_in(bundle)):
        version = quote(address(folder_of(bundle) / bundle.name))
        raise VersionHeld(
            f"Version {bundle.name} is held back, and version {verdict.against} still serves:\n"
            + "".join(f"- {reason}\n" for reason in verdict.reasons)
            + f"To publish it all the same: penchant promote {version}"
        )
