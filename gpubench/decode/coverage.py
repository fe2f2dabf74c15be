"""What a fit's runs say about a prediction, and so how wide its range is."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from gpubench.decode import scales
from gpubench.decode.scenario import Scenario
from gpubench.decode.target import DecodeTarget
from gpubench.decode.work import Step
from gpubench.models.formats import GGML_NAMES
from gpubench.profile import EngineRun, StepCounts

# All three are assumed.
REACH = 4
"""Runs cover contexts up to this many times their own."""
MINOR_KV_SHARE = 0.1
"""With less of a token's time than this in attention, any run covers the context."""
CARRIED = 0.5
"""Of what a fit changes, at least this power holds for work that its runs don't cover."""


class Coverage(NamedTuple):
    missing: list[str]
    """What the prediction has that none of the runs had."""
    change: float
    """The fitted speed over the unfitted one."""
    scatter: float
    """The factor by which the runs typically differ from their predictions, or among rounds."""
    scales: dict[str, float]
    """Those of the fit that apply."""

    def widened(self, low: float, high: float) -> tuple[float, float]:
        """A range around the fitted speed, with room for what the runs leave open."""
        back = self.change**-CARRIED if self.missing else 1
        return min(low * min(back, 1), 1 / self.scatter), max(high * max(back, 1), self.scatter)


def _new_formats(runs: Sequence[EngineRun], step: StepCounts, quant: str) -> list[str]:
    """A format of the same size is still new: one build is 40% slower in BF16 than in F16."""
    if any(run.quant == quant for run in runs):
        return []
    known = {GGML_NAMES.get(name, name) for run in runs for name in scales.major_formats(run.step)}
    new = (name for name in scales.major_formats(step) if GGML_NAMES.get(name, name) not in known)
    return [f"{name} weights" for name in new]


def _depth(step: StepCounts) -> float:
    """Attention's time grows in a line, so its share of a run counts, and not the run's context."""
    return min(step.kv_bytes / (step.dense_bytes + step.expert_bytes), 1)


def _missing(runs: Sequence[EngineRun], step: StepCounts, quant: str, kv_share: float) -> list[str]:
    steps, missing = [run.step for run in runs], _new_formats(runs, step, quant)
    if all(bool(each.expert_bytes) != bool(step.expert_bytes) for each in steps):
        missing.append("MoE models" if step.expert_bytes else "dense models")
    if kv_share > MINOR_KV_SHARE and REACH * max(map(_depth, steps)) < _depth(step):
        missing.append("a context this long")
    states = {kind for each in steps for kind in scales.variant_shares(each, "state")}
    if not states.issuperset(scales.variant_shares(step, "state")):
        missing.append("this kind of recurrent state")
    return missing


def _scatter(run: EngineRun) -> float:
    miss = abs(math.log((run.fitted_tok_s or run.tok_s) / run.tok_s))
    return max(math.exp(miss), 1 + (run.spread or 0) / 2)


def coverage(step: Step, quant: str, target: DecodeTarget, run: Scenario) -> Coverage | None:
    """Of one decode step. None if the target has no fit for this engine."""
    fit = target.fit(run.engine, run.backend)
    if fit is None:
        return None
    runs = [each for each in fit.runs if each.phase == "decode"]
    if not runs:  # Someone wrote the scales themselves.
        return Coverage([], 1, 1, fit.scales)
    counts = scales.counts_of(step)
    before = scales.unfitted_terms(counts, "decode", target, run.engine, run.backend)
    factors = scales.multipliers(counts, before, fit.scales, target)
    after = {term: before[term] * factor for term, factor in factors.items()}
    return Coverage(
        missing=_missing(runs, counts, quant, after.get("kv", 0) / sum(after.values())),
        change=sum(before.values()) / sum(after.values()),
        scatter=median(map(_scatter, runs)),
        scales=scales.applying(counts, fit.scales),
    )
