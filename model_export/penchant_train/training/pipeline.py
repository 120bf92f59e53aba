"""`penchant train` from end to end: read, train, compare with the serving version, publish."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from penchant.bundles.repository.layout import CHECKPOINTS, address, checkpoint_of
from penchant.bundles.repository.publishing import model_folder, rescue
from penchant.bundles.repository.storage import storage_of
from penchant.errors import Unavailable, UserError
from penchant.system.cpus import available_cpus
from penchant_train.data.dataset import Dataset
from penchant_train.data.labels import labels_of
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.data.neighbours import neighbours_in
from penchant_train.export.gate import serving_version
from penchant_train.export.publishing import export
from penchant_train.models.recipe import recipe_for, recipe_for_log
from penchant_train.training import inheriting
from penchant_train.training.text import with_earlier_text, with_new_text
from penchant_train.training.trainer import Observer, fit
from penchant_train.training.warm_start import WarmStart

log = logging.getLogger(__name__)

EVENTS_WORTH_THREADS = 2_000_000  # smaller logs train in batches too small to share between cores
COMMON_REPEATS = 0.1  # of the events


def train(
    sources: Sources,
    kind: str | None,
    models: Path | None,
    name: str | None = None,
    device: str = "auto",
    *,
    start: Path | None = None,
    force: bool = False,
    **choices: Any,
) -> dict[str, Any]:
    """`choices` are fields of `Recipe`. Returns where things went, and the validation metrics.

    start: a model to go on from, whose kind, folder and name are then the defaults.
    """
    old = None
    if start:
        origin, old = inheriting.load_start(start)
        recipe = inheriting.inherited_recipe(old, kind, choices)
        sources, kind = inheriting.inherited_sources(sources, old), recipe.kind
        models, name = models or origin.parent, name or origin.name
    if not (kind and models):
        raise UserError(
            f"{'--out' if kind else '--model'} is needed, unless --from names a model to go on from"
        )
    if sources.text_model and not sources.text:
        raise UserError("--text-model needs --text, which names the column to read")
    recipe_for(kind, **choices)  # refuse a bad setting before the long work
    device = torch_device(device)
    folder = model_folder(models, name or kind)
    checkpoints = storage_of(folder).local(folder) / CHECKPOINTS
    serving = None if force else serving_version(folder)
    with progress_on_stderr(f"Training {kind}") as observer:
        dataset = load_dataset(sources, observer.say)
        configure_torch(dataset)
        if old and labels_of(dataset).name == old.card.labels:
            scorer = WarmStart(old, dataset, recipe, device, observer).fit(serving)
        else:
            if old:
                observer.say("This log has another kind of labels, so training starts afresh.")
                dataset.items = with_earlier_text(dataset.items, old.items)
            else:
                dataset.items = with_new_text(dataset.items, sources, observer.say)
            recipe = recipe_for_log(kind, dataset, **choices)
            scorer = fit(dataset, recipe, device, observer, checkpoints, serving)
            scorer.neighbours = neighbours_in(dataset)
        for line in _conclusions(scorer.card.metrics, dataset):
            observer.say(line)
    checkpoint = checkpoints / f"unpublished-{secrets.token_hex(4)}.pt"
    scorer.save(checkpoint)  # first, so that a failed export does not cost the training
    try:
        bundle = export(scorer, models, folder.name, force=force, checkpoint=checkpoint)
    except (OSError, UserError, Unavailable) as error:
        fault = Unavailable if isinstance(error, Unavailable) else UserError
        raise fault(f"cannot publish: {error}. {rescue(checkpoint, folder)}") from error
    checkpoint.unlink()
    return {
        "bundle": address(bundle),
        "checkpoint": address(checkpoint_of(folder, bundle.name)),
        "validation": scorer.card.metrics,
    }


def _conclusions(metrics: Mapping[str, float], dataset: Dataset) -> Iterator[str]:
    # The pooled AUC also rewards telling keen users from idle ones, which puts no page in a better order.
    labels = labels_of(dataset)
    name, measure = ("page_auc", "within a page") if "page_auc" in metrics else ("auc", labels.auc_words)
    line = f"On held-out rows, the AUC {measure} is {metrics[name]:.3f}, where chance gives 0.5."
    if (baseline := metrics.get(f"baseline_{name}")) is not None:
        line += f" Ranking by {labels.baseline_words} alone gives {baseline:.3f}"
        line += "." if metrics[name] > baseline else ", so the model does no better than a counter."
    yield line
    for goal in dataset.goals:
        if (auc := metrics.get(f"goal_{goal}_auc")) is not None:
            yield f"For the goal {goal}, the AUC over all impressions is {auc:.3f}."
    yield labels.meaning.replace("click", dataset.target or "click") if labels.are_rates else labels.meaning
    if "title" in dataset.items.attributes and not dataset.items.text:
        yield "The items have titles. Train with --text title to place a new item by what its title says."
    if (repeats := dataset.share_of_repeats()) > COMMON_REPEATS:
        yield (
            f"{repeats:.0%} of the events are on an item that the user had before. "
            'Rank with "exclude_seen": false, or those items are left out.'
        )


def torch_device(device: str) -> str:
    if device == "cpu":
        return device
    cause = _why_not_cuda()
    if cause and device == "cuda":
        raise UserError(
            f"--device cuda: {cause}. Install a CUDA build of torch that suits the card, or use --device cpu"
        )
    if cause and torch.cuda.is_available():
        log.warning("training on the CPU, because %s", cause)
    return "cpu" if cause else "cuda"


def _why_not_cuda() -> str | None:
    if not torch.cuda.is_available():
        return (
            "torch finds no NVIDIA GPU or driver"
            if torch.version.cuda
            else "this torch was built without CUDA"
        )
    try:  # torch also calls a card available when it has no code for it
        torch.ones(1, device="cuda").sum().item()
    except (RuntimeError, AssertionError) as error:
        return f"torch cannot drive the GPU ({str(error).splitlines()[0]})"
    return None


def configure_torch(dataset: Dataset) -> None:
    torch.set_num_threads(min(available_cpus(), 8) if len(dataset.item) > EVENTS_WORTH_THREADS else 1)


@contextmanager
def progress_on_stderr(title: str) -> Iterator[Observer]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=1)
        yield Observer(say=console.print, advance=lambda share: progress.update(task, completed=share))
