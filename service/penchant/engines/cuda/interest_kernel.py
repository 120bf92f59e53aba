"""From attention's scores to the logit: softmax, the evolution or DIN's pooling, and the head.

A request has too few candidates to fill a GPU, so each gets a row of threads, called lanes, that share its
steps and its units. The last block's spare rows see no steps, and take part only in the barriers.
"""

import math
from typing import Any

from numba import cuda, float32

from penchant.engines.cuda.device_functions import (
    ALIGNMENT,
    LOWEST,
    ZERO,
    Array,
    Function,
    device_function,
    entry_of,
    leaky,
    sigmoid,
)
from penchant.engines.cuda.plan import Blocks, Entry, KernelPlan, PackedLayer


def lanes_for(plan: KernelPlan, blocks: Blocks) -> int:
    """A recurrence needs a lane for each unit of the state."""
    return -(-plan.state_width // blocks.lanes) * blocks.lanes if plan.hidden.outputs else blocks.lanes


def interest_kernel(plan: KernelPlan, blocks: Blocks) -> Function:
    """Launch it on a grid of (candidates / blocks.group, jobs), in blocks of (lanes, blocks.group)."""
    width, group, lanes = plan.width, blocks.group, lanes_for(plan, blocks)
    bilinear, softmax = not plan.attention, plan.softmax
    widest = max(layer.inputs for layer in plan.head)
    normalise, head = _softmax(lanes, group), _head(plan, lanes)
    summarise = _recurrence(plan, group) if plan.hidden.outputs else _unit_by_unit(plan, lanes)

    def score(weights: Array, entries: Array, inbox: Array, outbox: Array) -> None:
        lane, row, entry = cuda.threadIdx.x, cuda.threadIdx.y, entry_of(entries, cuda.blockIdx.y)
        candidate = cuda.blockIdx.x * group + row
        if candidate - row >= entry.size:
            return  # the whole block, so no barrier is left waiting
        steps = entry.steps if candidate < entry.size else 0
        scores = entry.attention + candidate * entry.steps
        # The head's layers take turns in the two halves. The first half starts as [q, s, products].
        values = cuda.shared.array((group, 2, widest), float32)[row]
        for k in range(lane, width, lanes):
            values[0, k] = inbox[entry.candidates + min(candidate, entry.size - 1) * width + k]
        cuda.syncthreads()

        if bilinear:
            for step in range(lane, steps, lanes):
                total = ZERO
                for k in range(width):
                    total += inbox[entry.keys + k * entry.steps + step] * values[0, k]
                outbox[scores + step] = total
        if softmax:
            normalise(outbox, scores, steps)
        cuda.syncthreads()
        summarise(weights, entry, inbox, outbox, scores, steps, values)
        cuda.syncthreads()
        logit = head(weights, entry, inbox, values)
        if lane == 0 and candidate < entry.size:
            outbox[entry.logits + candidate] = logit

    return score


def _softmax(lanes: int, group: int) -> Function:
    @device_function
    def normalise(outbox: Array, scores: int, steps: int) -> None:
        """In place. A lane touches only the steps that it scored."""
        lane, row = cuda.threadIdx.x, cuda.threadIdx.y
        peaks = cuda.shared.array((group, lanes), float32)
        totals = cuda.shared.array((group, lanes), float32)
        peak = LOWEST
        for step in range(lane, steps, lanes):
            peak = max(peak, outbox[scores + step])
        peaks[row, lane] = peak
        cuda.syncthreads()
        for other in range(lanes):
            peak = max(peak, peaks[row, other])
        total = ZERO
        for step in range(lane, steps, lanes):
            total += math.exp(outbox[scores + step] - peak)
        totals[row, lane] = total
        cuda.syncthreads()
        total = ZERO
        for other in range(lanes):
            total += totals[row, other]
        for step in range(lane, steps, lanes):
            outbox[scores + step] = math.exp(outbox[scores + step] - peak) / total

    return normalise


def _recurrence(plan: KernelPlan, group: int) -> Function:
    width, units, input_bias = plan.width, plan.state_width, plan.input_bias
    _, gates, matrix, bias, _ = plan.hidden
    scales_input, has_update_gate = plan.variant == "aigru", plan.variant != "agru"

    @device_function
    def inputs_at(entry: Entry, inbox: Array, outbox: Array, scores: int, step: int, unit: int) -> Any:
        at = entry.drive + step * gates + unit
        return outbox[scores + step], inbox[at], inbox[at + units], inbox[at + 2 * units]

    @device_function
    def evolve(
        weights: Array, entry: Entry, inbox: Array, outbox: Array, scores: int, steps: int, values: Array
    ) -> None:
        """A lane owns one unit, whose weights stay in its registers through all the steps."""
        lane, row = cuda.threadIdx.x, cuda.threadIdx.y
        # A step reads one half and writes the other, so it needs one barrier.
        states = cuda.shared.array((2, group, units), float32, ALIGNMENT)
        to_r = cuda.local.array(units, float32)
        to_u = cuda.local.array(units, float32)
        to_n = cuda.local.array(units, float32)
        r = min(lane, units - 1)
        u, n = r + units, r + 2 * units
        for k in range(units):
            at = matrix + k * gates
            to_r[k], to_u[k], to_n[k] = weights[at + r], weights[at + u], weights[at + n]
        bias_r = weights[bias + r] + weights[input_bias + r]
        bias_u = weights[bias + u] + weights[input_bias + u]
        bias_n, input_bias_n = weights[bias + n], weights[input_bias + n]

        state = ZERO
        ahead = inputs_at(entry, inbox, outbox, scores, 0, r) if steps else (ZERO, ZERO, ZERO, ZERO)
        for step in range(entry.steps):
            if lane < units:
                states[step & 1, row, lane] = state
            cuda.syncthreads()
            if step < steps:
                attention, input_r, input_u, input_n = ahead
                # Read a step early, so that the wait for memory overlaps with the arithmetic.
                ahead = inputs_at(entry, inbox, outbox, scores, min(step + 1, steps - 1), r)
                sum_r, sum_u, sum_n = bias_r, bias_u, bias_n
                for k in range(units):
                    other = states[step & 1, row, k]
                    sum_r += to_r[k] * other
                    sum_u += to_u[k] * other
                    sum_n += to_n[k] * other
                if scales_input:
                    gate = sigmoid(attention * input_u + sum_u)
                    input_r, input_n = attention * input_r, attention * input_n
                elif has_update_gate:
                    gate = attention * sigmoid(input_u + sum_u)
                else:
                    gate = attention
                new = math.tanh(input_n + input_bias_n + sigmoid(input_r + sum_r) * sum_n)
                state += gate * (new - state)
        if lane < units:
            values[0, width + lane] = state

    return evolve


def _unit_by_unit(plan: KernelPlan, lanes: int) -> Function:
    """The scan, or DIN's pooling. No unit of the state reads another, so the lanes need no barrier."""
    width, units, scans = plan.width, plan.state_width, plan.variant == "scan"

    @device_function
    def accumulate(
        weights: Array, entry: Entry, inbox: Array, outbox: Array, scores: int, steps: int, values: Array
    ) -> None:
        for k in range(cuda.threadIdx.x, units, lanes):
            state = ZERO
            for step in range(steps):
                if scans:
                    at = entry.drive + step * 2 * units + k
                    state += outbox[scores + step] * (inbox[at + units] - inbox[at] * state)
                else:
                    state += outbox[scores + step] * inbox[entry.drive + step * units + k]
            values[0, width + k] = state

    return accumulate


def _head(plan: KernelPlan, lanes: int) -> Function:
    width, units, products, lift = plan.width, plan.state_width, plan.lift.outputs, plan.lift.matrix
    tower = _tower(plan.head, lanes)

    @device_function
    def head(weights: Array, entry: Entry, inbox: Array, values: Array) -> Any:
        """The logit. values: [2, widest]"""
        for k in range(cuda.threadIdx.x, products, lanes):
            total = inbox[entry.taste + k]
            for j in range(units):
                total += weights[lift + j * width + k] * values[0, width + j]
            values[0, width + units + k] = total * values[0, k]
        cuda.syncthreads()
        direct = ZERO
        for k in range(products):
            direct += values[0, width + units + k]
        return tower(weights, entry, inbox, values) + direct

    return head


def _tower(layers: tuple[PackedLayer, ...], lanes: int, index: int = 0) -> Function:
    """The head from layer `index` on. Each layer has its own function, so that its widths are constants."""
    half = index % 2
    if index == len(layers):
        return device_function(lambda weights, entry, inbox, values: values[half, 0])
    inputs, outputs, matrix, bias, slope = layers[index]
    finish = _tower(layers, lanes, index + 1)

    @device_function
    def layer(weights: Array, entry: Entry, inbox: Array, values: Array) -> Any:
        for j in range(cuda.threadIdx.x, outputs, lanes):
            total = weights[bias + j] if index else inbox[entry.bias + j]
            for k in range(inputs):
                total += weights[matrix + k * outputs + j] * values[half, k]
            values[1 - half, j] = leaky(total, weights[slope])
        cuda.syncthreads()
        return finish(weights, entry, inbox, values)

    return layer
