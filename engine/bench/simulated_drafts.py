"""Arranges that the drafts of a random MTP head are accepted at a chosen rate, with no help from the server.

The head and the model draw with the same noise, so the higher the temperature, the less their unrelated logits matter
and the more often they agree. The benchmark only chooses that temperature. The server pays for the whole head, and
verifies its drafts as it would any others. What is assumed is that a trained head reaches the rate.
"""

import math
from bisect import bisect_left
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from engine.bench.presets import Preset
from engine.bench.shapes import text_config, with_text_config
from engine.records.errors import UserError

# SkyRL reports that 89%, 77% and 66% of Qwen3.5-9B's drafts are accepted up to depths 1, 2 and 3, which is 3.32 tokens
# a pass. One rate for each token cannot match all three. This one gives 88%, 77% and 67%, and the same 3.32.
PUBLISHED_ACCEPTANCE = 0.877
SIMULATED_WORKLOADS = ("reason", "agent", "tail", "turns")

# transformers draws weights with this standard deviation, unless the config has another.
_INITIALIZER_RANGE = 0.02
# The draw first chooses among blocks of so many tokens.
_BLOCK_TOKENS = 512


def with_simulated_drafts(preset: Preset, acceptance: float) -> Preset:
    """Returns the preset with a random MTP head, and with RL steps at the temperature that gives this acceptance."""
    if isinstance(preset.source, str):
        raise UserError(f"--simulated-acceptance needs a preset's model of random weights, not {preset.source}")
    text = text_config(preset.source)
    # A logit is the product of a normalized hidden state and a row of random weights.
    spread = text.get("initializer_range", _INITIALIZER_RANGE) * math.sqrt(text["hidden_size"])
    temperature = temperature_for(acceptance, spread)
    return replace(
        preset,
        source=with_text_config(preset.source, mtp_num_hidden_layers=1),
        **{name: replace(getattr(preset, name), temperature=temperature) for name in SIMULATED_WORKLOADS},
    )


def temperature_for(acceptance: float, logit_spread: float) -> float:
    """Returns the temperature at which two independent sets of normal logits give the same token so often."""
    temperatures = np.geomspace(0.1, 1000, 4000) * logit_spread

    def agreement_at(temperature: float) -> float:
        gap = math.sqrt(2) * logit_spread / temperature
        # Summing over a block averages the logits' differences.
        return _agreement(gap / math.sqrt(_BLOCK_TOKENS)) * _agreement(gap)

    return float(temperatures[bisect_left(temperatures.tolist(), acceptance, key=agreement_at)])


def _agreement(gap: float) -> float:
    """Returns how often Gumbel-max draws from p and q agree, if log(q / p) is normal with this standard deviation.

    Both choose token i with the probability 1 / sum over j of max(p_j / p_i, q_j / q_i).
    """
    normal, points = NormalDist(), 1000
    log_ratios = (gap * normal.inv_cdf((index + 0.5) / points) - gap**2 / 2 for index in range(points))
    sums = (normal.cdf(d / gap + gap / 2) + math.exp(-d) * normal.cdf(gap / 2 - d / gap) for d in log_ratios)
    return sum(1 / each for each in sums) / points
