"""Publishing a torch model as a bundle."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import orjson
import torch
from safetensors.numpy import save

from penchant.bundles.bundle import Manifest, Probe, graph_file
from penchant.bundles.features import Feature
from penchant.bundles.repository.publishing import model_folder, publish
from penchant.bundles.text import VECTOR_ITSELF
from penchant.catalogue.vocabulary import RESERVED
from penchant.errors import UserError
from penchant.scoring.model import Model
from penchant_train.export.gate import decide, serving_version
from penchant_train.export.graphs import cost_of, export_graphs, for_serving, stages_of
from penchant_train.models.embedding import EntityEmbedding, FeatureEmbedding
from penchant_train.models.scorer import Scorer

ROWS_AT_A_TIME = 65_536


def export(
    scorer: Scorer,
    models: Path,
    name: str | None = None,
    check: Callable[[Model], None] = lambda model: None,
    *,
    force: bool = False,
    checkpoint: Path | None = None,
) -> Path:
    """Make the next version of `models/name`, if it reproduces torch's scores and passes `check`.

    The gate may hold it back, which `gate.raise_if_held` tells. A copy of `checkpoint` is kept beside it.
    """
    scorer = scorer.cpu().eval()
    if not all(weight.isfinite().all() for weight in scorer.state_dict().values()):
        raise UserError("some of the model's weights are not finite, so nothing was published")
    folder = model_folder(models, name or scorer.card.kind)
    verdict = decide(scorer.card, serving_version(folder), force)
    return publish(
        folder,
        write=lambda draft: _write(scorer, draft).model_copy(update={"verdict": verdict}),
        check=lambda draft: check(Model(draft, engine="onnx", device="cpu", threads=1)),
        checkpoint=checkpoint,
    )


@torch.no_grad()
def _write(scorer: Scorer, folder: Path) -> Manifest:
    card, recipe = scorer.card, scorer.recipe
    # The signals' network has its own vectors. The users' and the context's go beside the sequence model's.
    users, contexts = [scorer.user], [scorer.context]
    items = {"history": scorer.history, "candidate": scorer.candidate}
    if signals := scorer.signals:
        users, contexts, items["signal"] = [*users, signals.user], [*contexts, signals.context], signals.item
        np.save(folder / "categories.npy", scorer.categories)
        (folder / "signals.safetensors").write_bytes(save(signals.kernel_weights()))
    feature_tables = _feature_tables("context", card.context_features, *contexts)
    if signals:
        feature_tables |= _feature_tables("request", card.candidate_features, signals.candidate)
    if scorer.steps:
        feature_tables["steps"] = scorer.steps.table().numpy()
    for name, embedding in items.items():
        if embedding is not None:
            _write_table(folder / f"{name}.npy", embedding.ids.num_embeddings, embedding)
            feature_tables |= _feature_tables(name, card.item_features, embedding.features)
    if text := scorer.items.text:
        np.save(folder / "text.npy", scorer.items.text_vectors)
        feature_tables[f"text.{text.settings.attribute}"] = VECTOR_ITSELF
        for name, content in text.files.items():
            (folder / name).write_bytes(content)
    user_ids = scorer.users.vocabulary.ids if recipe.user_width else []  # no id is kept without a use
    _write_table(folder / "user.npy", RESERVED + len(user_ids), *users)
    if scorer.neighbours:
        for name, table in scorer.neighbours._asdict().items():
            np.save(folder / f"neighbour_{name}.npy", table)
    np.save(folder / "prior.npy", scorer.prior.numpy())
    (folder / "features.safetensors").write_bytes(save(feature_tables))
    (folder / "items.json").write_bytes(orjson.dumps(scorer.items.vocabulary.ids))
    (folder / "users.json").write_bytes(orjson.dumps(user_ids))
    unavailable = []
    with (folder / "item_attributes.jsonl").open("wb") as lines:
        for row in range(scorer.items.vocabulary.size):
            attributes = scorer.items.attributes_at(row)
            lines.write(orjson.dumps(attributes, option=orjson.OPT_APPEND_NEWLINE))
            if attributes.get("available") == "false":
                unavailable.append(scorer.items.vocabulary.id_at(row))
    (folder / "unavailable.json").write_bytes(orjson.dumps(unavailable))

    network = for_serving(scorer.network)
    candidate_width = (scorer.candidate or scorer.history).ids.embedding_dim
    graphs = export_graphs(network, recipe.width, candidate_width, scorer.profile_width)
    for stage, graph in graphs.items():
        (folder / graph_file(stage)).write_bytes(graph)
    stages, weights = stages_of(network)
    if weights:
        (folder / "kernel.safetensors").write_bytes(save(weights))
    cost = cost_of(network, candidate_width)
    return Manifest(**dict(card), stages=stages, cost=cost, probes=_probes(scorer))


def _write_table(path: Path, size: int, *embeddings: EntityEmbedding) -> None:
    table = np.empty((size, sum(embedding.ids.embedding_dim for embedding in embeddings)), np.float32)
    for start in range(0, size, ROWS_AT_A_TIME):
        rows = np.arange(start, min(start + ROWS_AT_A_TIME, size))
        table[rows] = np.hstack([embedding(rows)[0].numpy() for embedding in embeddings])
    np.save(path, table)


def _feature_tables(
    prefix: str, features: tuple[Feature, ...], *embeddings: FeatureEmbedding
) -> dict[str, np.ndarray]:
    return {
        f"{prefix}.{feature.name}": np.hstack([table.detach().numpy() for table in tables])
        for feature, *tables in zip(features, *(each.parameters() for each in embeddings), strict=True)
    }


def _probes(scorer: Scorer) -> list[Probe]:
    """At the lengths where exporters and engines go wrong, with known and unknown ids."""
    random = np.random.default_rng(0)
    unknown = "\N{EMPTY SET}"

    def draw(ids: list[str], count: int) -> list[str]:
        return [ids[at] if at < len(ids) else unknown for at in random.integers(len(ids) + 1, size=count)]

    def value_of(feature: Feature) -> str:
        return draw(list(feature.values), 1)[0] if feature.values else str(np.mean(feature.knots or 1))

    card, steps, items = scorer.card, scorer.recipe.history_length, scorer.items.vocabulary.ids
    probes = []
    for length in sorted({0, 1, 2, steps - 1, steps + 1}):
        [user_id] = draw(scorer.users.vocabulary.ids if scorer.recipe.user_width else [], 1)
        history, candidates = draw(items, length), [*draw(items, 4), unknown]
        probe = Probe(user_id=user_id, history=history, candidates=candidates)
        if length:
            probe.context = {feature.name: value_of(feature) for feature in card.context_features}
            probe.features = {
                one.name: ["", *(value_of(one) for _ in candidates[1:])] for one in card.candidate_features
            }
        probes.append(probe)
    if scorer.signals:  # with no counters to read, the others may give the signals' network no weight
        signals = scorer.signals.made_up_signals(len(probes[-1].candidates), random)
        probes.append(probes[-1].model_copy(update={"signals": signals.tolist()}))
    for probe in probes:
        request = probe.user_id, probe.candidates, probe.history, probe.context
        values = scorer.trace(*request, signals=probe.given_signals(), candidate_features=probe.features)
        probe.scores = values["scores"][0].tolist()
        probe.goals = {goal: values["goals"][0, :, at].tolist() for at, goal in enumerate(card.goals)}
    return probes
