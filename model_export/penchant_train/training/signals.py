"""Fitting the network over the signals, and blending it with the sequence model."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from penchant.bundles.blend import Blend, Situation, Terms
from penchant.catalogue.vocabulary import UNKNOWN
from penchant.signals.units import COLUMNS, NAMES, is_repeat
from penchant_train.data.signals import NEGATIVES, PLAIN_IDS, SignalLog
from penchant_train.data.splitting import some_pages
from penchant_train.evaluation.metrics import aucs_by_group
from penchant_train.models.embedding import bags_of
from penchant_train.models.recipe import LARGE_LOG
from penchant_train.models.signals import SignalModel
from penchant_train.training.blending import fit_blend, fit_line, shift_for, thinned_shift
from penchant_train.training.losses import Objective, outcome_losses
from penchant_train.training.optimiser import Optimiser, Rates
from penchant_train.training.validation import Validation, recent_rate

# Epochs and rates. A log of news gains from the longer, and one whose items last overfits in it.
SHORT, LONG = (3, Rates(4e-3, 2e-3, 4e-3, decay=0.1)), (6, Rates(8e-3, 1e-3, 8e-3, decay=0.15))
SECOND_PACE = 0.5  # of the rates, for the further epochs that include the held rows
LEAST_STEPS, MOST_STEPS = 300, 6000
LASTING_ITEMS = 0.8  # ids are learned only if this share of the later rows is of items that training saw
BATCH_ROWS = 512
GOAL_WEIGHT = 1.5  # of a goal's loss. With less, the shared layers serve the score at the goals' cost
STIFF_ROWS = 1700  # a bend in a curve costs as the square of this over the rows: few rows bend it at random
DAILY_SWING = 0.08  # in log-odds. The newest hours may differ this much from the rest, and it does not last
PARTIAL_SHARE = 0.2  # of the targets, which are seen with signals stale or missing
# One impression in so many is also seen as of a new item with no attributes. Where categories or ids explain
# the clicks, a model would otherwise never learn to read the audience, which is all that such an item has.
BARE_EVERY = 8


class SignalFit:
    """The sequence model overfits its own training rows, so the two learn apart and are then blended."""

    def __init__(self, objective: Objective, log: SignalLog, training: np.ndarray, held: np.ndarray) -> None:
        self._scorer, self._dataset, self._shift = objective.scorer, objective.dataset, objective.labels.shift
        scorer, dataset = self._scorer, self._dataset
        self.log, self._labels, self._tensor = log, objective.labels, objective.tensor
        self._random = np.random.default_rng([scorer.recipe.seed, 1 << 20])
        most_training, most_held = self._labels.most_signal_targets
        training = some_pages(dataset, training, most_training, self._random)
        held = some_pages(dataset, held, most_held, self._random)
        against_popularity = not scorer.card.popularity_prior
        targets = np.union1d(training, held)
        self._sample = log.sample(targets, objective.clicks_by_item, against_popularity, self._random)
        self._training, self._held = targets.searchsorted(training), targets.searchsorted(held)
        lasting = np.isin(dataset.item[held], dataset.item[training]).mean() >= LASTING_ITEMS
        self._learns_ids = lasting and self._labels.are_rates  # otherwise an id repeats the popularity prior
        self._schedule = LONG if self._labels.are_rates and not lasting else SHORT
        self._contexts = bags_of(scorer.card.context_features, dataset.contexts)
        self._features = bags_of(scorer.card.candidate_features, dataset.candidate_features)

    def validate(self, validation: Validation) -> dict[str, float]:
        """Learn from the training rows, set the blends on the held ones, and return the figures there."""
        sample, held, are_rates = self._sample, self._held, self._labels.are_rates
        model = self._scorer.signals = self._first_model()
        targets, candidates, labels = sample.targets[held], sample.candidates[held], sample.labels[held]
        (sequence, prior), offsets = validation.parts(targets, candidates), sample.offsets[held]
        offsets = offsets + np.log(self._observed(held))
        blend = self._scorer.card.blend = Blend()
        if self._scorer.recipe.position_bias:  # or the blend would scale up what is left of a place's effect
            places = (
                model.position(self._tensor(self._dataset.position[targets, None])).detach().cpu().numpy()
            )
            offsets = offsets + places - places.mean()
        for name, logits, repeats, rows in self._cases(model):
            # With no live popularity, only the prior orders a stranger's list, so it keeps its full share.
            shares_prior = name == "stale"
            parts = np.stack(
                [logits, sequence + prior, 0 * prior] if shares_prior else [logits, sequence, prior], 2
            )
            rows = np.flatnonzero(rows)
            if name == "complete" and are_rates:
                some = rows[::BARE_EVERY]
                items, signals = _bare(candidates[some], sample.complete[held[some]])
                bare = (
                    self.logits(model, targets[some], items, signals)[..., 0],
                    *validation.parts(targets[some], items),
                )
                parts, rows = np.r_[parts, np.stack(bare, 2)], np.r_[rows, some]
            else:
                parts = parts[rows]
            new, repeat = fit_blend(parts, repeats[rows], labels[rows], offsets[rows], self._shift)
            if shares_prior:
                new, repeat = new._replace(prior=new.sequence), repeat._replace(prior=repeat.sequence)
            blend.rows[name] = new, repeat
        blend.rows["no_store"] = blend.rows["stale"]
        if are_rates:
            self._fit_no_store(validation)
        goals = self._calibrate_goals(model, sequence, prior)
        own, repeats = self._predict(model, held, sample.complete), is_repeat(sample.complete[held])

        drawn = slice(1 + NEGATIVES)  # the user's own items are harder negatives than the figures are for

        def figures(logits: np.ndarray) -> dict[str, float]:
            return self._labels.figures(targets, logits[:, drawn], labels[:, drawn])

        def aucs(prefix: str, logits: np.ndarray) -> dict[str, float]:
            return {f"{prefix}_{name}": value for name, value in figures(logits).items() if "auc" in name}

        blended = figures(blend(sequence, prior, own, repeats))
        signals = np.nan_to_num(sample.complete[held], nan=0 if are_rates else -30)
        counters = [aucs("baseline", signals[..., NAMES.index(name)]) for name in self._labels.baselines]
        baseline = max(counters, key=lambda found: sum(found.values()))
        return blended | aucs("signals", own) | aucs("sequence", sequence + prior) | baseline | goals

    def take_in_newest(self, validation: Validation) -> None:
        """Learn again from all the rows. Both networks have then moved, so the click rate is set again."""
        sample, held, blend = self._sample, self._held, self._scorer.card.blend
        everything = np.arange(len(sample.targets))
        model = self._scorer.signals = self._final_model(everything)
        if not self._labels.are_rates:
            return
        parts = validation.parts(sample.targets[held], sample.candidates[held])
        recent, overall = (
            self._shift_on(rows, self._predict(model, rows, sample.complete)) for rows in (held, everything)
        )
        swing = float(np.clip(recent - overall, -DAILY_SWING, DAILY_SWING))
        self._fit_no_store(validation, blend.rows["no_store"][0].sequence)
        for name, logits, repeats, rows in self._cases(model):
            labels = sample.labels[held][rows]
            if labels.any() and not labels.all():
                blended = blend(*parts, logits, repeats, {name: 1})
                blend.shift(self._shift_on(held[rows], blended[rows]) - swing, only=name)
        if self._features:
            blend.rows["no_store"] = blend.rows["stale"]
        self._calibrate_goals(model, *parts)

    def _calibrate_goals(
        self, model: SignalModel, sequence: np.ndarray, prior: np.ndarray
    ) -> dict[str, float]:
        """Set each goal's level on the held rows, and return its AUC there."""
        if not model.goals:
            return {}
        dataset, sample, held = self._dataset, self._sample, self._held
        aucs: dict[str, float] = {}
        targets, kept = sample.targets[held], self._scorer.recipe.nonclicks_kept
        own, blend = (
            self.logits(model, targets, sample.candidates[held], sample.complete[held]),
            self._scorer.card.blend,
        )
        blended = blend(sequence, prior, own[..., 0], is_repeat(sample.complete[held]))
        blended += np.log(kept)  # as it will end
        blend.goals = [(follows, 0.0) for follows in model.goals.follows.tolist()]
        logits = blend.of_goals(own, blended)[:, 0]
        click_rate, weights = dataset.rates(targets)[0], np.where(dataset.clicked[targets], 1, 1 / kept)
        for at, goal in enumerate(dataset.goals, 1):
            rate = recent_rate(dataset, targets, at) / (click_rate + (1 - click_rate) / kept)
            constant = shift_for(rate, logits[:, at - 1], weights * dataset.observed[targets, at])
            blend.goals[at - 1] = blend.goals[at - 1][0], constant
            [auc] = aucs_by_group(np.zeros_like(held), dataset.reached[targets, at - 1], logits[:, at - 1])
            aucs |= {} if np.isnan(auc) else {f"goal_{goal}_auc": float(auc)}
        return aucs

    def _observed(self, chosen: np.ndarray) -> np.ndarray:
        return self._dataset.observed[self._sample.targets[chosen], :1]

    def _shift_on(self, chosen: np.ndarray, logits: np.ndarray) -> float:
        """What gives these impressions' logits their rate."""
        dataset, targets, kept = (
            self._dataset,
            self._sample.targets[chosen],
            self._scorer.recipe.nonclicks_kept,
        )
        rate = dataset.rates(targets)[0]
        return thinned_shift(rate, logits, dataset.clicked[targets], kept, self._observed(chosen))

    def _fit_no_store(self, validation: Validation, slope: float | None = None) -> None:
        """The sequence model alone. The signals left are counts that grow with time, and inflate scores."""
        if self._features:  # which only the signals' network reads
            return
        sample, held = self._sample, self._held
        sequence, _ = validation.parts(sample.targets[held], sample.candidates[held], plain=True)
        slope = slope or fit_line(sequence, sample.labels[held])[0]
        alone = Terms(0.0, slope, 0.0, validation.shift_for(slope * sequence, sample.targets[held]))
        self._scorer.card.blend.rows["no_store"] = alone, alone

    def _cases(self, model: SignalModel) -> Iterator[tuple[Situation, np.ndarray, np.ndarray, np.ndarray]]:
        """Each blend's name, the held targets' logits and repeats, [M, K], and which targets it is for."""
        sample, held = self._sample, self._held
        complete, partial = (
            (self._predict(model, held, signals), is_repeat(signals[held]))
            for signals in (sample.complete, sample.partial)
        )
        stale = np.isnan(sample.partial[held, 0, NAMES.index("item_share_14d")])
        plain = sample.shortfalls[held] == PLAIN_IDS
        yield "complete", *complete, np.ones_like(stale)
        yield "clicks_only", *partial, ~stale & ~plain
        yield "plain_ids", *partial, ~stale & plain
        yield "stale", *partial, stale

    def _first_model(self) -> SignalModel:
        return self._trained(self._training, *self._schedule)

    def _final_model(self, everything: np.ndarray) -> SignalModel:
        (epochs, rates), first = self._schedule, self._scorer.signals
        if first and self._schedule is LONG and len(everything) > LARGE_LOG:  # too long to run twice
            return self._continued(first, everything, epochs // 3, rates.times(SECOND_PACE))
        return self._trained(everything, epochs, rates)

    def _continued(self, start: SignalModel, chosen: np.ndarray, epochs: int, rates: Rates) -> SignalModel:
        model = copy.deepcopy(start)
        model.item.trained[self._sample.candidates[chosen, 0]] |= bool(model.item.trained.any())
        return self._learned(model, chosen, epochs, rates)

    def _trained(self, chosen: np.ndarray, epochs: int, rates: Rates) -> SignalModel:
        """chosen: places in the sample"""
        scorer, sample = self._scorer, self._sample
        torch.manual_seed(scorer.recipe.seed)
        model = SignalModel(scorer.card, scorer.items, scorer.users)
        some = chosen[:: len(chosen) * sample.labels.shape[1] // 50_000 + 1]
        model.fit_grid(np.r_[sample.complete[some], sample.partial[some]].reshape(-1, len(NAMES)))
        if model.goals:
            targets = sample.targets[chosen]
            model.goals.start_from(self._dataset.outcomes(targets), self._dataset.rates(targets))
        model.item.trained[:] = False
        model.item.trained[sample.candidates[chosen, 0]] = bool(self._learns_ids)
        stiffness = min(STIFF_ROWS / sample.labels[chosen].size, 1) ** 2
        return self._learned(model, chosen, epochs, rates, LEAST_STEPS, stiffness)

    def _learned(
        self,
        model: SignalModel,
        chosen: np.ndarray,
        epochs: int,
        rates: Rates,
        least_steps: int = 0,
        stiffness: float = 0,
    ) -> SignalModel:
        scorer, sample, dataset = self._scorer, self._sample, self._dataset
        per_epoch = -(-len(chosen) // max(BATCH_ROWS // sample.labels.shape[1], 128))
        epochs = min(max(epochs, least_steps // per_epoch), 10, max(MOST_STEPS // per_epoch, 2))
        batches = [
            part
            for _ in range(epochs)
            for part in np.array_split(self._random.permutation(chosen), per_epoch)
        ]
        optimiser = Optimiser(model.to(scorer.prior.device).train(), rates)
        is_score = np.eye(1 + len(dataset.goals), dtype=np.float32)[0]  # the goals have biases of their own
        for step, batch in enumerate(batches):
            items, signals = sample.candidates[batch], sample.complete[batch]
            short = round(len(batch) * PARTIAL_SHARE)
            signals[:short] = sample.partial[batch[:short]]
            if self._labels.are_rates:
                items[::BARE_EVERY], signals[::BARE_EVERY] = _bare(items[::BARE_EVERY], signals[::BARE_EVERY])
            targets, shifts = sample.targets[batch], sample.offsets[batch, :, None] + self._shift * is_score
            logits = self._logits(model, targets, items, signals) + self._tensor(shifts)
            if scorer.recipe.position_bias:
                logits = logits + model.position(self._tensor(dataset.position[targets, None, None]))
            labels = dataset.outcomes(targets)[:, None] if dataset.goals else sample.labels[batch, :, None]
            losses = outcome_losses(
                logits, self._tensor(labels), self._tensor(dataset.observed[targets, None])
            ).mean((0, 1))
            (losses[0] + GOAL_WEIGHT * losses[1:].sum() + stiffness * model.bends()).backward()
            optimiser.step((step + 0.5) / len(batches))
        return model.eval()

    def _predict(self, model: SignalModel, chosen: np.ndarray, signals: np.ndarray) -> np.ndarray:
        """signals: the sample's `complete` or `partial` -> [chosen, K]"""
        sample = self._sample
        return self.logits(model, sample.targets[chosen], sample.candidates[chosen], signals[chosen])[..., 0]

    @torch.no_grad()
    def logits(self, model: SignalModel, *columns: np.ndarray) -> np.ndarray:
        """columns: targets [M], their candidates [M, K] and their signals -> [M, K, 1 + goals]"""
        batches = zip(*(np.array_split(each, columns[1].size // 4096 + 1) for each in columns), strict=True)
        return np.concatenate([self._logits(model, *batch).cpu().numpy() for batch in batches])

    def _logits(
        self, model: SignalModel, targets: np.ndarray, items: np.ndarray, signals: np.ndarray
    ) -> Tensor:
        features = (self._contexts, targets), (self._features, targets)
        return model(self._tensor(signals), items, self._dataset.user[targets], *features)


def _bare(items: np.ndarray, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    signals = signals.copy()
    signals[..., COLUMNS["category"]] = signals[..., COLUMNS["text"]] = np.nan
    return np.full_like(items, UNKNOWN), signals
