"""The conformance suite's models, with weights large enough to show a swapped gate or a lost bias."""

import torch

from penchant_train.models.random_weights import random_scorer


def enlarged_scorer(**choices):
    scorer = random_scorer(items=40, **choices)
    generator = torch.Generator().manual_seed(1)
    growth = 1.2 if choices["kind"] == "din" else 2  # DIN's sum is not normalised, and would saturate
    with torch.no_grad():
        for name, module in scorer.network.named_modules():
            if isinstance(module, torch.nn.PReLU):  # all start at 0.25, which would hide a misplaced slope
                module.weight.uniform_(-0.4, 0.8, generator=generator)
            elif isinstance(module, torch.nn.Linear | torch.nn.GRU):
                for weight in module.parameters():
                    weight *= 1.5 if "head" in name else growth
    return scorer
