"""The fused CPU kernel, against an independent float64 version of the formulas."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import penchant
from penchant.engines.cpu_kernel import (
    AttentionKernel,
    EncoderKernel,
    EvolutionKernel,
    HeadKernel,
    ScanKernel,
    blocks,
)
from penchant.engines.cpu_kernel.compiler import LANES
from penchant.engines.weights import AttentionWeights, EncoderWeights, EvolutionWeights, HeadWeights, Layer
from penchant.system.compiling import sources_of
from support import formulas
from support.sampling import sampled

VARIANTS = ["augru", "agru", "aigru"]
BILINEAR, PLAIN = (), (80, 40)

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def normal(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def matrix(rng, outputs, inputs, gain=1.0):
    return normal(rng, outputs, inputs, scale=gain / np.sqrt(inputs))


def attention_case(rng, sizes, steps, count, width, softmax=True, slope=0.25):
    """Weights and the arguments of a call. `sizes` are the hidden layers' widths, none for bilinear."""
    candidates = normal(rng, count, width)
    if not sizes:
        return AttentionWeights(softmax), (matrix(rng, steps, width), None, candidates)
    layers = [
        Layer(matrix(rng, outputs, inputs), normal(rng, outputs), slope)
        for inputs, outputs in zip(sizes, (*sizes[1:], 1), strict=True)
    ]
    layers[-1] = replace(layers[-1], slope=1.0)
    first = matrix(rng, sizes[0], width), matrix(rng, sizes[0], width)
    arguments = normal(rng, steps, width), normal(rng, steps, sizes[0]), candidates
    return AttentionWeights(softmax, *first, slope, tuple(layers)), arguments


def evolution_case(rng, variant, steps, count, width, gain=1.0):
    biases = normal(rng, 2, 3 * width)
    weights = EvolutionWeights(variant, biases[0], matrix(rng, 3 * width, width, gain), biases[1])
    return weights, (normal(rng, steps, 3 * width, scale=gain), rng.random((steps, count), np.float32))


def layer(rng, outputs, inputs, slope=1.0):
    return Layer(matrix(rng, outputs, max(inputs, 1))[:, :inputs], normal(rng, outputs), slope)


def head_case(rng, count, width, state_width, sizes, products):
    first = [matrix(rng, sizes[0], inputs) for inputs in (width, state_width)]
    more = (matrix(rng, sizes[0], width), matrix(rng, width, state_width)) if products else (None, None)
    layers = layer(rng, sizes[1], sizes[0], 0.25), layer(rng, 1, sizes[1])
    shapes = (count, width), (count, state_width), (1, sizes[0]), (1, width)
    return HeadWeights(*first, *more, -0.5, layers), [normal(rng, *shape) for shape in shapes]


def assert_close(found, expected, tolerance=2e-6):
    assert found.shape == expected.shape and found.dtype == np.float32
    size = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * size, equal_nan=False)


def test_a_case_worked_by_hand():
    keys = np.array([[0], [np.log(3)]], np.float32)
    attention = AttentionKernel(AttentionWeights(softmax=True))(keys, None, np.ones((1, 1), np.float32))
    assert_close(attention, np.array([[0.25], [0.75]]))

    # With no weights u = 1/2 and n = tanh(drive), which is 1 and then -1: s = 1/8, then 1/8 + 3/8 * -9/8.
    nothing = np.zeros(3, np.float32)
    evolution = EvolutionKernel(EvolutionWeights("augru", nothing, nothing[:, None], nothing))
    assert_close(
        evolution(np.array([[0, 0, 99], [0, 0, -99]], np.float32), attention), np.array([[-19 / 64]])
    )


@pytest.mark.parametrize("depth", [0, 1, 2, 3])
@quick
@given(
    rng=seeds, steps=st.integers(0, 20), count=st.integers(1, 100), width=st.integers(1, 70), data=st.data()
)
def test_attention_follows_the_formulas(depth, rng, steps, count, width, data):
    sizes = data.draw(st.tuples(*[st.integers(1, 90)] * depth))
    softmax, slope = data.draw(st.booleans()), data.draw(st.sampled_from([0, 0.25, 1, -0.5, 1.5]))
    weights, arguments = attention_case(rng, sizes, steps, count, width, softmax, slope)
    assert_close(AttentionKernel(weights)(*arguments), formulas.attention(weights, *arguments))


@pytest.mark.parametrize("variant", VARIANTS)
@quick
@given(rng=seeds, steps=st.integers(0, 20), count=st.integers(1, 100), width=st.integers(1, 50))
def test_evolution_follows_the_formulas(variant, rng, steps, count, width):
    weights, arguments = evolution_case(rng, variant, steps, count, width)
    interest = EvolutionKernel(weights)(*arguments)
    assert interest.flags.c_contiguous
    assert_close(interest, formulas.evolution(weights, *arguments))


@quick
@given(rng=seeds, steps=st.integers(0, 20), count=st.integers(1, 100), width=st.integers(1, 70))
def test_the_scan_follows_the_formulas(rng, steps, count, width):
    drive = formulas.scan_drive(matrix(rng, 2 * width, 4), 0, normal(rng, steps, 4)).astype(np.float32)
    attention = rng.random((steps, count), np.float32)
    assert_close(ScanKernel()(drive, attention), formulas.scan(drive, attention))


@quick
@given(rng=seeds, steps=st.integers(0, 20), widths=st.tuples(*[st.integers(1, 70)] * 4), data=st.data())
def test_the_encoder_follows_the_formulas(rng, steps, widths, data):
    width, step_width, state_width, units = widths
    scan, taste, profile_width = (
        data.draw(kind) for kind in (st.booleans(), st.booleans(), st.integers(0, 9))
    )
    weights = EncoderWeights(
        layer(rng, 3 * step_width, width),
        layer(rng, 3 * step_width, step_width),
        {"offsets": layer(rng, units, step_width), "drive": layer(rng, 2 * state_width, step_width)},
        scan,
        layer(rng, units, profile_width),
        layer(rng, width, step_width) if taste else None,
        fading=0.6,
    )
    arguments = normal(rng, steps, width), normal(rng, 1, profile_width)
    found = EncoderKernel(weights, longest=20)(*arguments)
    for name, expected in formulas.encoder(weights, *arguments).items():
        assert_close(found[name], expected)


@quick
@given(
    rng=seeds, count=st.integers(1, 110), widths=st.tuples(*[st.integers(1, 70)] * 4), products=st.booleans()
)
def test_the_head_follows_the_formulas(rng, count, widths, products):
    weights, (candidates, interest, *user) = head_case(rng, count, *widths[:2], widths[2:], products)
    head = HeadKernel(weights)
    assert_close(head(candidates, interest, *user), formulas.head(weights, candidates, interest, *user))
    assert_close(
        head(candidates, interest[:, :0], *user), formulas.head(weights, candidates, 0 * interest, *user)
    )


def test_a_logit_does_not_depend_on_the_other_candidates():
    weights, (candidates, interest, *user) = head_case(np.random.default_rng(0), 101, 7, 5, (9, 3), True)
    head = HeadKernel(weights)
    alone = np.concatenate([head(candidates[[row]], interest[[row]], *user) for row in range(101)])
    candidates[0] = interest[0] = np.nan
    together = head(candidates, interest, *user)
    assert np.isnan(together[0])
    np.testing.assert_array_equal(together[1:], alone[1:])


@pytest.mark.vnni
@quick
@given(
    rng=seeds,
    steps=st.integers(0, 20),
    count=st.integers(1, 100),
    widths=st.tuples(*[st.integers(1, 70)] * 3),
)
def test_the_fast_precision_stays_near_the_formulas(rng, steps, count, widths):
    scorer, arguments = attention_case(rng, widths[1:], steps, count, widths[0], softmax=False)
    assert_close(AttentionKernel(scorer, fast=True)(*arguments), formulas.attention(scorer, *arguments), 1e-3)
    cell, arguments = evolution_case(rng, "augru", steps, count, widths[0])
    assert_close(EvolutionKernel(cell, fast=True)(*arguments), formulas.evolution(cell, *arguments), 2e-4)


@pytest.mark.vnni
@pytest.mark.parametrize("size", [0, 1e-6, 1, 1e6])
@pytest.mark.parametrize("pattern", [np.ones(64), np.eye(64)[0]], ids=["flat", "spike"])
def test_integers_do_not_overflow_when_weights_and_inputs_line_up(pattern, size):
    rows = np.tile(pattern, (64, 1)).astype(np.float32)
    weights = AttentionWeights(
        False, rows, rows, 0.25, (Layer(rows, 0 * rows[0], 0.25), Layer(-rows[:1], rows[0, :1] * 0, 1))
    )
    arguments = 3 * rows[:2], 0 * rows[:2], size * rows[:3]
    np.testing.assert_allclose(
        AttentionKernel(weights, fast=True)(*arguments), formulas.attention(weights, *arguments), rtol=1e-3
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("steps", "width"), [(0, 65), (9, 70), (9, 128)])
def test_few_candidates_of_a_wide_model_get_the_same_interest(variant, steps, width):
    weights, (drive, attention) = evolution_case(np.random.default_rng(0), variant, steps, 40, width)
    evolution = EvolutionKernel(weights)
    together = evolution(drive, attention)
    assert_close(together, formulas.evolution(weights, drive, attention))
    np.testing.assert_array_equal(evolution(drive, attention[:, :3]), together[:3])


@pytest.mark.parametrize("variant", VARIANTS)
def test_error_stays_small_over_a_long_history_with_large_weights(variant):
    rng = np.random.default_rng(1)
    scorer, arguments = attention_case(rng, PLAIN, 1000, 20, 32)
    cell, (drive, _) = evolution_case(rng, variant, 1000, 20, 32, gain=2)
    expected = formulas.evolution(cell, drive, formulas.attention(scorer, *arguments))
    assert_close(EvolutionKernel(cell)(drive, AttentionKernel(scorer)(*arguments)), expected)


def test_softmax_counts_a_long_tail_of_tiny_weights():
    keys = np.full((1000, 1), -17, np.float32)  # each is under half a rounding step of the first
    keys[0] = 0
    weights, arguments = AttentionWeights(softmax=True), (keys, None, np.ones((1, 1), np.float32))
    assert_close(
        AttentionKernel(weights)(*arguments), formulas.attention(weights, *arguments), tolerance=2e-7
    )


def test_gates_are_accurate_over_their_whole_range():
    # One AIGRU step of width one gives sigmoid(a) * tanh(a).
    nothing = np.zeros(3, np.float32)
    weights = EvolutionWeights("aigru", nothing, nothing[:, None], nothing)
    sweep = np.concatenate([np.linspace(-40, 40, 100_001), [-1e30, 1e30]]).astype(np.float32)
    arguments = np.ones((1, 3), np.float32), sweep[None]
    assert_close(
        EvolutionKernel(weights)(*arguments), formulas.evolution(weights, *arguments), tolerance=5e-7
    )


@pytest.mark.parametrize("sizes", [BILINEAR, PLAIN])
def test_extreme_logits_stay_finite(sizes):
    rng = np.random.default_rng(2)
    scorer, (keys, offsets, candidates) = attention_case(rng, sizes, 30, 20, 16)
    arguments = keys * 1e12, offsets, candidates * 1e12
    attention = AttentionKernel(scorer)(*arguments)
    assert_close(attention, formulas.attention(scorer, *arguments))
    cell, (drive, _) = evolution_case(rng, "augru", 30, 20, 16)
    assert_close(
        EvolutionKernel(cell)(drive * 1e30, attention), formulas.evolution(cell, drive * 1e30, attention)
    )


@pytest.mark.parametrize("variant", ["augru", "agru"])
def test_a_step_without_attention_leaves_the_state_exactly_as_it_was(variant):
    weights, (drive, attention) = evolution_case(np.random.default_rng(3), variant, 8, 5, 10)
    attention[5:] = 0
    evolution = EvolutionKernel(weights)
    np.testing.assert_array_equal(evolution(drive, attention), evolution(drive[:5], attention[:5]))


@pytest.fixture(params=["bilinear", "mlp", pytest.param("fast", marks=pytest.mark.vnni)])
def model(request):
    """Both stages as one function, and arguments for it."""
    rng = np.random.default_rng(4)
    sizes, fast = BILINEAR if request.param == "bilinear" else PLAIN, request.param == "fast"
    scorer, arguments = attention_case(rng, sizes, 30, 70, 18)
    cell, (drive, _) = evolution_case(rng, "augru", 30, 70, 22)
    attention, evolution = AttentionKernel(scorer, fast), EvolutionKernel(cell, fast)
    return lambda drive, *inputs: evolution(drive, attention(*inputs)), (drive, *arguments)


def test_a_candidate_does_not_depend_on_the_others(model):
    interest, (*user, candidates) = model
    alone = np.concatenate([interest(*user, candidate[None]) for candidate in candidates])
    candidates[0] = np.nan
    together = interest(*user, candidates)
    assert np.isnan(together[0]).all()
    np.testing.assert_array_equal(together[1:], alone[1:])


def test_read_only_and_strided_arrays_serve(model):
    interest, arguments = model

    def awkward(array):
        array = np.repeat(array, 2, axis=1)[:, ::2]
        array.flags.writeable = False
        return array

    found = interest(*(None if array is None else awkward(array) for array in arguments))
    np.testing.assert_array_equal(found, interest(*arguments))


def test_threads_share_one_instance(model):
    interest, (*user, candidates) = model
    requests = [candidates[first:] for first in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda request: interest(*user, request), requests))
    expected = interest(*user, candidates)
    for first, result in enumerate(results):
        np.testing.assert_array_equal(result, expected[first:])


def test_attention_stays_valid_after_later_calls():
    weights, (keys, offsets, candidates) = attention_case(np.random.default_rng(5), PLAIN, 10, 40, 8)
    attention = AttentionKernel(weights)
    first = attention(keys, offsets, candidates)
    attention(keys, offsets, -candidates)
    assert_close(first, formulas.attention(weights, keys, offsets, candidates))


def test_shapes_that_do_not_fit_are_refused():
    rng = np.random.default_rng(6)
    scorer, (keys, offsets, candidates) = attention_case(rng, PLAIN, 10, 4, 8)
    cell, (drive, attention) = evolution_case(rng, "augru", 10, 4, 8)
    head, (*per_candidate, bias, taste) = head_case(rng, 4, 8, 8, (5, 3), True)
    for call, complaint in [
        (lambda: HeadKernel(head)(*per_candidate, bias[:, 1:], taste), "do not fit"),
        (lambda: HeadKernel(head)(*per_candidate, bias, None), "do not fit"),
        (lambda: ScanKernel()(drive[1:], attention), "differ in steps"),
        (lambda: AttentionKernel(scorer)(keys, offsets, candidates[:, 1:]), "differ in width"),
        (lambda: AttentionKernel(scorer)(keys[:, 1:], offsets, candidates[:, 1:]), "keys"),
        (lambda: AttentionKernel(scorer)(keys, offsets[1:], candidates), "Offsets"),
        (lambda: AttentionKernel(scorer)(keys, None, candidates), "Offsets"),
        (lambda: EvolutionKernel(cell)(drive[1:], attention), "Drive"),
        (lambda: replace(scorer, layers=scorer.layers[1:]), "one score"),
        (lambda: replace(cell, hidden_bias=cell.hidden_bias[1:]), "3H"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            call()


def test_vector_accesses_are_checked_when_numba_checks_bounds(monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)

    @numba.njit
    def move(array, row, column, to_row):
        blocks.store(array, to_row, 0, blocks.load(array, row, column, 2, 1))

    array = np.zeros((3, LANES), np.float32)
    move(array, 1, 0, 0)
    for corner in [(2, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 2)]:
        with pytest.raises(IndexError):
            move(array, *corner)


START = """
import numpy as np
from penchant.engines.cpu_kernel import AttentionKernel
from penchant.engines.weights import AttentionWeights

attention = AttentionKernel(AttentionWeights(softmax=True))
ones = np.ones((4, 2), np.float32)
assert (attention(ones, None, ones) == 0.25).all()
print("loaded" if attention._kernel.stats.cache_hits else "compiled")
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the kernel's folder, and a function that starts it in a new process."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(penchant.__file__).parent, tmp_path / "penchant", ignore=ignore)

    def start(**settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        command = [sys.executable, "-c", START]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment | settings, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip(), result.stderr

    return tmp_path / "penchant/engines/cpu_kernel", start


def test_a_kernels_sources_are_all_that_it_can_reach_in_any_folder():
    package = Path(penchant.__file__).parent
    reached = {path.relative_to(package).as_posix() for path in sources_of(package / "signals/replay.py")}
    assert {"system/hashing.py", "signals/window.py", "signals/__init__.py"} <= reached
    assert "scoring/model.py" not in reached


@pytest.mark.slow
def test_the_cache_is_used_only_for_the_same_build(installed, tmp_path):
    folder, start = installed
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert start(**cache) == ("compiled", "")
    assert start(**cache, NUMBA_CPU_NAME="generic") == ("compiled", "")
    assert start(**cache, NUMBA_BOUNDSCHECK="1") == ("compiled", "")
    assert start(**cache) == ("loaded", "")
    assert not list(folder.rglob("*.nbi"))

    for source, outcome in (("../../http/v1.py", "loaded"), ("../weights.py", "compiled")):
        with (folder / source).open("a") as file:
            file.write("# changed\n")
        assert start(**cache) == (outcome, "")

    for path in (tmp_path / "cache").rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    outcome, warning = start(**cache)
    assert outcome == "compiled" and "NUMBA_CACHE_DIR" in warning


@pytest.mark.slow
def test_it_starts_with_nowhere_to_write(installed):
    folder, start = installed
    blocked = folder / "__pycache__"
    blocked.touch()  # unlike permissions, a file in a folder's place also stops root
    outcome, warning = start(HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert outcome == "compiled" and "NUMBA_CACHE_DIR" in warning


TARGETS = {"bounds-checked": {"NUMBA_BOUNDSCHECK": "1"}, "generic": {"NUMBA_CPU_NAME": "generic"}}
if LANES >= 8:  # an x86 CPU
    AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    TARGETS["avx2-bounds-checked"] = AVX2 | TARGETS["bounds-checked"]


@pytest.mark.slow
@pytest.mark.parametrize("target", sampled(TARGETS, "avx2-bounds-checked"))
def test_the_quick_tests_pass_for_other_targets(target):
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "not slow", "-p", "no:cacheprovider"]
    result = subprocess.run(command, env=os.environ | TARGETS[target], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
