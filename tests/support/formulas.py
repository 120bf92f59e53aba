"""DIEN's stages in float64 NumPy, sharing no code with any kernel."""

import numpy as np


def _leaky(x, slope):
    return np.where(x < 0, slope * x, x)


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def attention(weights, keys, offsets, candidates):
    """Attention [T, C], from keys [T, D], offsets [T, A1] or None, and candidates [C, D]."""
    keys, candidates = keys.astype(np.float64), candidates.astype(np.float64)
    if weights.query is None:
        scores = keys @ candidates.T
    else:
        x = candidates @ weights.query.T + (keys[:, None] * candidates) @ weights.product.T + offsets[:, None]
        x = _leaky(x, weights.slope)
        for layer in weights.layers:
            x = _leaky(x @ layer.weight.T + layer.bias, layer.slope)
        scores = x[..., 0]
    if not weights.softmax:
        return scores
    odds = np.exp(scores - scores.max(axis=0, initial=-np.inf))
    return odds / odds.sum(axis=0)


def evolution(weights, drive, attention):
    """The last state [C, H], from drive [T, 3H] and attention [T, C]."""
    state = np.zeros((attention.shape[1], weights.hidden_weight.shape[1]))
    for term, a in zip(drive.astype(np.float64), attention.astype(np.float64)[..., None], strict=True):
        inputs = (a * term if weights.variant == "aigru" else term) + weights.input_bias
        input_r, input_u, input_n = np.split(inputs, 3, axis=-1)
        hidden_r, hidden_u, hidden_n = np.split(
            state @ weights.hidden_weight.T + weights.hidden_bias, 3, axis=-1
        )
        r, u = _sigmoid(input_r + hidden_r), _sigmoid(input_u + hidden_u)
        n = np.tanh(input_n + r * hidden_n)
        gate = {"augru": a * u, "agru": a, "aigru": u}[weights.variant]
        state = state + gate * (n - state)
    return state


def scan_drive(weight, bias, steps):
    """u and u * n, [T, 2H], from the scan's input layer and steps [T, D]."""
    into_u, into_n = np.split(steps.astype(np.float64) @ weight.T + bias, 2, axis=-1)
    return np.hstack([_sigmoid(into_u), _sigmoid(into_u) * np.tanh(into_n)])


def scan(drive, attention):
    """The last state [C, H], from drive [T, 2H] and attention [T, C]."""
    state = np.zeros((attention.shape[1], drive.shape[1] // 2))
    for term, a in zip(drive.astype(np.float64), attention.astype(np.float64)[..., None], strict=True):
        u, u_times_n = np.split(term, 2)
        state = state + a * (u_times_n - u * state)
    return state


def _linear(layer, x):
    return _leaky(x.astype(np.float64) @ layer.weight.T + layer.bias, layer.slope)


def encoder(weights, history, profile):
    """The user's values by name, from history [T, D] and profile [1, U]."""
    states = [np.zeros(weights.hidden.weight.shape[1])]
    for item in history:
        input_r, input_z, input_n = np.split(_linear(weights.input, item), 3)
        hidden_r, hidden_z, hidden_n = np.split(_linear(weights.hidden, states[-1]), 3)
        z, n = _sigmoid(input_z + hidden_z), np.tanh(input_n + _sigmoid(input_r + hidden_r) * hidden_n)
        states.append((1 - z) * n + z * states[-1])
    steps = np.array(states)[1:]
    values = {"keys": steps, "bias": _linear(weights.profile, profile)}
    values |= {name: _linear(layer, steps) for name, layer in weights.readers.items()}
    if weights.scan:
        values["drive"] = scan_drive(weights.readers["drive"].weight, weights.readers["drive"].bias, steps)
    if weights.taste:
        fading = np.arange(len(history), 0.0, -1) ** -weights.fading
        values["taste"] = _linear(weights.taste, states[-1][None]) + fading / np.linalg.norm(fading) @ history
    return values


def head(weights, candidates, interest, bias, taste):
    """Logits [C], from candidates [C, D], interest [C, H], bias [1, F] and taste [1, D]."""
    q, s = candidates.astype(np.float64), interest.astype(np.float64)
    x, direct = q @ weights.candidate.T + s @ weights.interest.T + bias, 0
    if weights.lift is not None:
        p = (s @ weights.lift.T + taste) * q
        x, direct = x + p @ weights.product.T, p.sum(axis=1)
    x = _leaky(x, weights.slope)
    for layer in weights.layers:
        x = _linear(layer, x)
    return x[:, 0] + direct
