"""`penchant evaluate` from end to end: choose the future, replay it, and say what could mislead."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from penchant.catalogue.vocabulary import RESERVED, UNKNOWN
from penchant.errors import UserError
from penchant.records.history import Item
from penchant.records.timestamps import iso_time
from penchant.scoring.model import Model
from penchant_train.data.dataset import Dataset
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.evaluation.baselines import BASELINES, Popularity
from penchant_train.evaluation.cases import IMPRESSIONS, Cases, draw_cases
from penchant_train.evaluation.earnings import measure_earnings
from penchant_train.evaluation.holdout import Holdout, load_holdout
from penchant_train.evaluation.measuring import Recommender, measure_clicks, measure_lists
from penchant_train.evaluation.replay import ServedModel
from penchant_train.evaluation.results import MODELS, Comparison, Evaluation, verdict

COMMON_REPEATS = 0.1  # of the wanted items; from this share, lists with repeats count in the verdict


def evaluate(
    models: Sequence[Model],
    sources: Sources,
    test: Path | None = None,
    pairs: Path | None = None,
    test_from: int | None = None,
    users: int | None = None,
    ranked_users: int | None = None,
    seed: int = 0,
    say: Callable[[str], None] = lambda line: None,
) -> Evaluation:
    """models: one or two; test_from: in milliseconds"""
    named = dict(zip(MODELS, models, strict=False))
    holdout = _holdout(models, as_trained(sources, models), test, pairs, test_from, say)
    second = {"model": models[1].name, "version": models[1].version} if models[1:] else None
    found = Evaluation(models[0].name, models[0].version, holdout.description if holdout else None, second)
    if holdout is None:
        found.validation = {name: model.manifest.metrics for name, model in named.items()}
        found.verdict = (
            "The log has no click later than the training, so these are the validation figures in the "
            "bundle. To see whether the model beats the baselines, add later events."
        )
        return found

    cases = draw_cases(holdout, users, ranked_users, seed)
    found.users = cases.population
    for name, model in named.items():
        if sources.items:
            add_new_items(model, holdout.log)
        found.warnings += _warnings(f"the {name}", model, holdout, cases)
    if holdout.held.all() or not any(case.seen for case in cases.asked):
        found.warnings.append(
            "no evaluated user has an event in the past. Give the earlier events too, with the same user ids."
        )
    for warning in found.warnings:
        say(f"warning: {warning}")

    recommenders: dict[str, Recommender] = {
        name: ServedModel(each, holdout.log) for name, each in named.items()
    }
    recommenders |= {name: baseline(holdout) for name, baseline in BASELINES.items()}
    say(f"Scoring for {len(cases.asked):,} users.")
    clicks = {name: measure_clicks(each, holdout, cases.asked) for name, each in recommenders.items()}
    for way in clicks[MODELS[0]]:
        found.click[way] = Comparison.of(way, {name: clicks[name][way] for name in clicks}, cases.asked, seed)

    for goal in holdout.log.goals if holdout.on_impressions else ():
        say(f"Scoring the goal {goal}.")
        found.goals[goal] = _on_goal(goal, named, holdout, cases, seed)

    found.earnings = measure_earnings(models[0], holdout, cases.asked, seed)

    say(f"Ranking {len(models[0].catalogue):,} items for {len(cases.ranked):,} users.")
    lists = {name: measure_lists(each, cases.ranked) for name, each in recommenders.items()}
    wanted, new = (sum(len(getattr(case, part)) for case in cases.ranked) for part in ("wanted", "new"))
    top_n = "top-N for the next basket" if cases.in_baskets else "top-N"
    if new:
        of_new = {name: each.new for name, each in lists.items()}
        found.top_n = Comparison.of(f"{top_n} without repeats", of_new, cases.wanting_new, seed)
    if new < wanted:
        of_all = {name: each.with_repeats for name, each in lists.items()}
        found.top_n_with_repeats = Comparison.of(f"{top_n} with repeats", of_all, cases.ranked, seed)

    # Drawn negatives decide only where there is nothing else.
    tasks = [found.top_n, found.top_n_with_repeats if wanted - new >= COMMON_REPEATS * wanted else None]
    deciding = [] if holdout.on_impressions else list(filter(None, tasks))
    found.verdict = verdict(deciding or list(found.click.values()))
    found.verdict = "\n".join([found.verdict, *(verdict([task]) for task in found.goals.values())])
    if holdout.on_impressions and wanted:
        found.verdict = f"Top-N does not count here: users could click only what was shown.\n{found.verdict}"
    return found


def _on_goal(goal: str, models: dict[str, Model], holdout: Holdout, cases: Cases, seed: int) -> Comparison:
    own = Holdout(holdout.log.for_goal(goal), holdout.held, holdout.description)
    rivals: dict[str, Recommender] = {name: ServedModel(each, own.log, goal) for name, each in models.items()}
    rivals["the item's past rate"] = Popularity(own)
    metrics = {name: measure_clicks(each, own, cases.asked)[IMPRESSIONS] for name, each in rivals.items()}
    return Comparison.of(f"the goal {goal}", metrics, cases.asked, seed)


def as_trained(sources: Sources, models: Sequence[Model]) -> Sources:
    """So that the log is read with all that any of the models reads."""
    cards = [model.manifest for model in models]
    if len(targets := dict.fromkeys(card.target or "clicks" for card in cards)) > 1:
        raise UserError(f"the models predict different things: {' and '.join(targets)}. Evaluate each alone")
    kept = [card.history.behaviors or () for card in cards]
    item_features = {feature.name for card in cards for feature in card.given_item_features}
    text = {column for card in cards if card.text for column in card.text.columns}
    return replace(
        sources,
        behaviors=tuple(dict.fromkeys(name for names in kept for name in names)) if all(kept) else None,
        target=cards[0].target,
        goals=[goal for goal in cards[0].goals if all(goal in card.goals for card in cards)],
        card=next((card for card in cards if card.feedback), cards[0]),
        check_behaviors=False,
        candidate_features=sorted({feature.name for card in cards for feature in card.candidate_features}),
        context=sorted({feature.name for card in cards for feature in card.context_features}),
        item_features=sorted(item_features) if sources.items else (),
        text=sorted(text) if sources.items else (),
    )


def add_new_items(model: Model, log: Dataset) -> None:
    """As `penchant ingest --items` would."""
    ids = log.items.vocabulary.ids
    new = np.flatnonzero(model.catalogue.vocabulary.rows(ids) == UNKNOWN).tolist()
    model.update_items(Item(ids[at], log.items.attributes_at(at + RESERVED)) for at in new)


def _holdout(
    models: Sequence[Model],
    sources: Sources,
    test: Path | None,
    pairs: Path | None,
    test_from: int | None,
    say: Callable[[str], None],
) -> Holdout | None:
    """By default, what is later than all that the models trained on. None if that holds no click."""
    ends = [model.manifest.trained_on[1] for model in models if model.manifest.trained_on]
    if test_from is not None and (test or pairs):
        raise UserError("--test-from, --test and --pairs each name the future. Give one of them")
    if test or pairs or (test_from is None and not ends):
        return load_holdout(sources, test, pairs, say)
    log, start = load_dataset(sources, say), max(ends) + 1 if test_from is None else test_from
    held = log.timestamp >= start
    if (held & log.clicked & log.is_target).any():
        return Holdout(log, held, f"the events from {iso_time(start)}")
    if test_from is not None:
        last = iso_time(int(log.timestamp[log.clicked].max()))
        raise UserError(f"--test-from {iso_time(start)} leaves no click to predict. The last is at {last}")
    return None


def _warnings(name: str, model: Model, holdout: Holdout, cases: Cases) -> Iterator[str]:
    card, times = model.manifest, holdout.log.timestamp[holdout.held]
    if card.trained_on and not holdout.negatives:
        first, last = card.trained_on
        if inside := np.count_nonzero((times >= first) & (times <= last)):
            yield (
                f"{inside:,} of the {len(times):,} held-out events overlap the period that {name} was "
                f"trained on ({iso_time(first)} to {iso_time(last)}), so its figures may be too good. "
                "That does no harm if the log was split user by user, and the model has no signals and "
                "never saw these events."
            )
    if card.popularity_prior and not holdout.on_impressions:
        yield (
            f"{name} has a popularity prior, so negatives drawn by popularity are unfair to it. Read the "
            "uniform negatives and top-N, or train with --no-popularity-prior to measure personal fit alone."
        )
    if holdout.on_impressions and card.labels == "sampled":
        yield (
            f"{name} was not trained on impressions, so its scores are not click rates, and its log loss "
            "and predicted clicks mean little here."
        )
    wanted = [item_id for case in cases.ranked for item_id in case.wanted]
    if unknown := np.count_nonzero(model.catalogue.vocabulary.rows(wanted) == UNKNOWN):
        yield (
            f"{name} does not know the item of {unknown:,} of {len(wanted):,} held-out clicks, which "
            "count as misses in top-N. --items adds new items to its catalogue."
        )
