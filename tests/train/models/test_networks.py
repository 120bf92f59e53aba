"""The rules that every network keeps, whatever its weights."""

import dataclasses

import numpy as np
import pytest
import torch

from penchant_train.data.batches import training_batches
from penchant_train.models.evolution import Evolution, Scan
from penchant_train.models.network import select_readers
from penchant_train.models.random_weights import random_scorer
from penchant_train.models.rtcn import blocks_to_cover
from penchant_train.training.losses import EarlierItemTerm
from penchant_train.training.optimiser import RowOptimiser
from support import formulas
from support.datasets import SMALL, dataset_of, objective_for

VARIANTS = {
    **{name: ("dien", {"evolution": name}) for name in ("augru", "scan", "agru", "aigru", "gru")},
    "mlp": ("dien", {"attention": "mlp"}),
    **{kind: (kind, {}) for kind in ("din", "rtcn", "lr", "fm", "widedeep", "deepfm")},
}
EPOCH = 1_700_000_000


@pytest.fixture(params=VARIANTS)
def variant(request):
    return VARIANTS[request.param]


def inputs(scorer, users=2, steps=9, candidates=4):
    generator = torch.Generator().manual_seed(0)
    width = (scorer.candidate or scorer.history).ids.embedding_dim
    shapes = (steps, scorer.recipe.width), (1, scorer.profile_width), (candidates, width)
    return [torch.randn(users, *shape, generator=generator).double() for shape in shapes]


def test_nothing_depends_on_padding_or_on_later_steps(variant):
    kind, choices = variant
    scorer = random_scorer(kind, **choices).double()
    history, profile, candidates = inputs(scorer)

    def run(steps):
        scorer.zero_grad()
        state = scorer.network.encode(steps, torch.tensor([[5], [0]]), profile)
        logits = scorer.network.score(state, candidates)
        logits.sum().backward()
        return [logits, *(p.grad for p in scorer.network.parameters() if p.grad is not None)]

    exact = run(history[:, :5])
    assert all(value.isfinite().all() for value in exact)
    torch.testing.assert_close(run(history), exact)


def test_one_pass_gives_every_reader_what_serving_would(variant):
    kind, choices = variant
    scorer = random_scorer(kind, **choices).double()
    history, profile, candidates = inputs(scorer, users=1)
    lengths = [0, 1, 4, 9]
    network = scorer.network
    state = network.encode(history, torch.tensor([lengths]), profile.expand(-1, 4, -1))
    together = network.score(select_readers(state, torch.arange(4)[None]), candidates)[0]
    for reader, length in enumerate(lengths):
        alone = network.encode(history[:, : max(length, 1)], torch.tensor([[length]]), profile)
        torch.testing.assert_close(together[reader], network.score(alone, candidates)[0, reader])


@pytest.mark.parametrize("kind", ["dien", "din"])
def test_an_empty_history_gives_zero_interest(kind):
    values = random_scorer(kind).trace("u1", ["i1", "i2"], [])
    assert not values["interest"].any() and not values["attention"].any()
    assert values["scores"].isfinite().all()


def test_zero_attention_leaves_the_augru_state_exactly_as_it_was():
    torch.manual_seed(0)
    cell, before = Evolution(4, 3, "augru"), torch.randn(1, 2, 3)
    attention = torch.tensor([[[0.0, 0.5]]])
    after = cell(attention, torch.ones(1, 1, 1), torch.randn(1, 1, 9), before)
    assert torch.equal(after[0, 0], before[0, 0]) and not torch.equal(after[0, 1], before[0, 1])


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 8, 21])
def test_the_parallel_scan_equals_the_loop(steps):
    torch.manual_seed(0)
    cell, history, attention = Scan(4, 3).requires_grad_(False), torch.randn(steps, 4), torch.rand(steps, 5)
    drive = formulas.scan_drive(cell.input.weight.numpy(), cell.input.bias.numpy(), history.numpy())
    found = cell(attention[None], **cell.prepare(history[None]))[0]
    np.testing.assert_allclose(found, formulas.scan(drive, attention.numpy()), atol=1e-6)


def test_rtcn_uses_the_fewest_blocks_that_reach_the_oldest_step():
    assert [blocks_to_cover(steps) for steps in (1, 5, 6, 29, 30, 61, 62, 125)] == [1, 1, 2, 3, 4, 4, 5, 5]
    network = random_scorer("rtcn", history_length=29).network.double()
    steps = torch.randn(1, network.join.out_features, 1, 30, dtype=torch.double, requires_grad=True)
    network.horizontal(steps)[..., -1].sum().backward()
    assert steps.grad[0, :, 0].any(0).tolist() == [False] + [True] * 29


def losses_and_gradients(objective, batch):
    objective.scorer.eval().zero_grad()
    losses = objective(batch, np.random.default_rng(0))
    sum(losses.values()).backward()
    return losses, objective.scorer.history.ids.weight.grad.to_dense()


def one_batch(dataset):
    [batch] = training_batches(dataset, np.arange(len(dataset.item)), 10, 10_000, np.random.default_rng(0))
    return batch


@pytest.mark.parametrize("loss", ["softmax", "inner_product"])
def test_extra_padding_changes_no_loss_and_no_gradient(tmp_path, loss):
    dataset = dataset_of(tmp_path, [(f"u{at % 9 % 4}", f"i{at % 11}", EPOCH + at) for at in range(24)])
    objective, batch = objective_for(dataset, auxiliary_loss=loss, **SMALL), one_batch(dataset)
    padded = dataclasses.replace(batch, history=np.pad(batch.history, ((0, 0), (0, 3))))
    losses, gradient = losses_and_gradients(objective, batch)
    torch.testing.assert_close(losses_and_gradients(objective, padded), (losses, gradient))
    assert set(losses) == {"click", "auxiliary"} and not gradient[0].any()


@pytest.mark.parametrize("loss", ["softmax", "inner_product"])
def test_single_events_have_no_auxiliary_term_and_still_train(tmp_path, loss):
    dataset = dataset_of(tmp_path, [(f"u{at}", f"i{at % 5}", EPOCH + at) for at in range(20)])
    losses, gradient = losses_and_gradients(
        objective_for(dataset, auxiliary_loss=loss, **SMALL), one_batch(dataset)
    )
    assert losses["auxiliary"] == 0 and losses["click"] > 0
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("ahead", [{}, {"horizon": 3, "reach": 5}], ids=str)
def test_the_backward_loss_sets_each_item_against_the_later_ones_and_trains_no_network(tmp_path, ahead):
    rows = [("alone", "rival", EPOCH), *(("u", item, EPOCH + 1 + at) for at, item in enumerate("abc"))]
    dataset = dataset_of(tmp_path, rows)
    objective = objective_for(dataset, backward_weight=1, dropout=0, repeats=False, **SMALL, **ahead)
    scorer = objective.scorer.eval()
    [vectors] = scorer.history(dataset.items.vocabulary.rows(["rival", "a", "b", "c"]))
    rival, a, b, c = vectors.detach()
    after_a = (b + 2**-0.8 * c) / (1 + 2**-1.6) ** 0.5
    rivals = np.log(
        objective.recipe.auxiliary_rivals / 4
    )  # the one legal negative has a quarter of the clicks
    gaps = torch.stack([after_a @ (rival - a), c @ (rival - b)])
    loss = objective(one_batch(dataset), np.random.default_rng(0))["backward"]
    assert loss.item() == pytest.approx(torch.nn.functional.softplus(gaps + rivals).mean().item(), rel=1e-6)
    loss.backward()
    assert all(weight.grad is None for weight in scorer.network.parameters())


def test_the_backward_loss_reads_only_the_start_of_a_huge_window(tmp_path):
    dataset = dataset_of(tmp_path, [("bulk", f"i{at}", EPOCH) for at in range(500)])
    [batch] = training_batches(dataset, np.arange(500), 1000, 10_000, np.random.default_rng(0))
    objective = objective_for(dataset, backward_weight=1, **SMALL)
    assert len(EarlierItemTerm(objective, batch, np.random.default_rng(0)).rows[0]) == 64
    assert losses_and_gradients(objective, batch)[0]["backward"] > 0


def test_no_legal_negative_gives_no_loss(tmp_path):
    dataset = dataset_of(tmp_path, [("u", "only", EPOCH + at) for at in range(5)])
    losses, gradient = losses_and_gradients(objective_for(dataset, **SMALL), one_batch(dataset))
    assert losses == {"click": 0, "auxiliary": 0} and not gradient.any()


def test_negatives_get_gradients_in_the_item_table(tmp_path):
    dataset = dataset_of(tmp_path, [("early", "rival", EPOCH), ("u", "a", EPOCH + 1), ("u", "b", EPOCH + 2)])
    own = np.flatnonzero(dataset.user == dataset.users.vocabulary.row("u"))
    [batch] = training_batches(dataset, own, 10, 100, np.random.default_rng(0))
    _, gradient = losses_and_gradients(objective_for(dataset, **SMALL), batch)
    assert gradient[dataset.items.vocabulary.row("rival")].any()


def test_a_step_moves_only_the_rows_of_its_batch_and_catches_up_on_decay():
    table = torch.nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=True)
    optimiser = RowOptimiser([table.weight], weight_decay=0.5)
    (table(torch.tensor([1, 2])) * torch.tensor([[3.0], [0.0]])).sum().backward()
    optimiser.step(1, rate=0.1)
    decayed = np.exp(-0.05)
    np.testing.assert_allclose(table.weight[:, 0].detach(), [1, decayed - 0.1, decayed, 1], rtol=1e-5)
    (table(torch.tensor([3])) * 0).sum().backward()
    optimiser.step(3, rate=0.1)
    assert table.weight[3, 0].item() == pytest.approx(decayed**3)
