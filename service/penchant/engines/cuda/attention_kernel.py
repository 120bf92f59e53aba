"""The attention network, for every pair of a step and a candidate at once.

A block takes one step of one job. It folds that step's key into the first layer, in shared memory, for all
its candidates to read. A thread keeps its candidates and the second layer's sums in registers, and adds each
unit of the first layer to those sums as soon as it has it, so the first layer is never stored.
"""

from typing import Any

from numba import cuda, float32

from penchant.engines.cuda.device_functions import (
    ALIGNMENT,
    Array,
    Function,
    device_function,
    entry_of,
    leaky,
)
from penchant.engines.cuda.plan import ATTENTION_REGISTERS, Blocks, KernelPlan, PackedLayer


def candidates_a_thread(plan: KernelPlan, blocks: Blocks) -> int:
    """Reading shared memory takes longer than the arithmetic, so two candidates share each read."""
    registers = plan.width + sum(layer.outputs for layer in plan.attention[:-1])
    return max(1, min(blocks.each, ATTENTION_REGISTERS // registers))


def attention_kernel(plan: KernelPlan, blocks: Blocks) -> Function:
    """Launch it on a grid of (blocks of candidates, steps, jobs). It writes raw scores, [C, T]."""
    width, threads, each = plan.width, blocks.pairs, candidates_a_thread(plan, blocks)
    units, outputs, matrix, bias, _ = plan.attention[0]
    query, product, slope = plan.fold, plan.fold + units * width, plan.fold + 2 * units * width
    rows = min(units, max(1, blocks.panel // (width + outputs)))
    finish = _later_layers(plan.attention)

    def attend(weights: Array, entries: Array, inbox: Array, outbox: Array) -> None:
        thread, step, entry = cuda.threadIdx.x, cuda.blockIdx.y, entry_of(entries, cuda.blockIdx.z)
        first = cuda.blockIdx.x * threads * each + thread
        if step >= entry.steps or first - thread >= entry.size:
            return  # the whole block, so no barrier is left waiting
        folded = cuda.shared.array((rows, width), float32, ALIGNMENT)
        second = cuda.shared.array((rows, outputs), float32, ALIGNMENT)
        vectors = cuda.local.array((each, width), float32)
        sums = cuda.local.array((each, outputs), float32)
        for own in range(each):
            candidate = min(first + own * threads, entry.size - 1)  # spare threads repeat the last one
            for k in range(width):
                vectors[own, k] = inbox[entry.candidates + candidate * width + k]
            for j in range(outputs):
                sums[own, j] = weights[bias + j]

        for start in range(0, units, rows):
            count = min(rows, units - start)
            cuda.syncthreads()
            for cell in range(thread, count * width, threads):
                at, k = start * width + cell, cell % width
                key = inbox[entry.keys + k * entry.steps + step]
                folded[cell // width, k] = weights[query + at] + weights[product + at] * key
            for cell in range(thread, count * outputs, threads):
                second[cell // outputs, cell % outputs] = weights[matrix + start * outputs + cell]
            cuda.syncthreads()
            for unit in range(count):
                for own in range(each):
                    total = inbox[entry.offsets + step * units + start + unit]
                    for k in range(width):
                        total += folded[unit, k] * vectors[own, k]
                    total = leaky(total, weights[slope])
                    for j in range(outputs):
                        sums[own, j] += second[unit, j] * total

        for own in range(each):
            candidate = first + own * threads
            if candidate < entry.size:
                outbox[entry.attention + candidate * entry.steps + step] = finish(weights, sums[own])

    return attend


def _later_layers(layers: tuple[PackedLayer, ...]) -> Function:
    """From the sums of `layers[0]`, in one thread's registers, to the score."""
    if len(layers) == 1:
        return device_function(lambda weights, sums: sums[0])
    slope, (inputs, outputs, matrix, bias, _) = layers[0].slope, layers[1]
    finish = _later_layers(layers[1:])

    @device_function
    def layer(weights: Array, previous: Array) -> Any:
        sums = cuda.local.array(outputs, float32)
        for j in range(outputs):
            sums[j] = weights[bias + j]
        for k in range(inputs):
            value = leaky(previous[k], weights[slope])
            for j in range(outputs):
                sums[j] += weights[matrix + k * outputs + j] * value
        return finish(weights, sums)

    return layer
