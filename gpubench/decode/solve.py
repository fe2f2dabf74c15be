"""The most probable scales for some runs, under a prior at 1.

A run's time is the sum of its parts: one for each variant of each term, times the scales of both.
The scales' logarithms are normal, and those of the terms are correlated, so a term that no run
exercises follows the others part of the way. The variants' scales only say how they differ.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpubench.decode import scales
from gpubench.decode.target import DecodeTarget
from gpubench.profile import EngineRun

Array: TypeAlias = NDArray[np.float64]
Terms: TypeAlias = Sequence[Mapping[str, float]]
"""Each run's unfitted seconds, by term."""


class Prior(NamedTuple):
    """Standard deviations of logarithms."""

    terms: dict[str, float]
    """Of each term's own factor."""
    shared: float
    """Of a factor on every term."""
    formats: float
    """Of one weight format's factor against the others'."""
    attention: float = 0
    routing: float = 0
    """The same for attention's reads and heads, and for routing against other launches. Only
    calibration's models tell these apart."""


# Round figures, chosen by leaving models out of the published decode speeds (docs/fitting.md).
# Bandwidth is well known; a kernel's cost isn't.
CATALOGUED = Prior(
    {"weights": 0.04, "experts": 0.1, "arithmetic": 0.3, "launches": 0.3, "kv": 0.15, "state": 0.4},
    shared=0.05,
    formats=0.03,
)
# The figures from here on are assumed.
# The defaults of a CPU, or of bare figures, say little of any one build. Weights and experts still
# come from one memory, so two models can't set them far apart.
ASSUMED = Prior(
    {"weights": 0.04, "experts": 0.1, "arithmetic": 0.6, "launches": 0.8, "kv": 0.6, "state": 0.6},
    shared=0.3,
    formats=0.4,
)
# Calibration's models differ in one thing at a time, so each term can go where its runs say.
CALIBRATED = Prior(
    {"weights": 0.1, "experts": 0.4, "arithmetic": 0.6, "launches": 1.0, "kv": 1.0, "state": 1.0},
    shared=0.3,
    formats=0.6,
    attention=1.5,
    routing=1.2,
)
PREFILL = Prior({scales.PREFILL: 0.7}, shared=0, formats=0.3)
USUAL_MISS, SHARE_OF_MISS = 0.3, 0.5
"""`shared` widens to this share of a miss beyond the usual: then no one term can be the cause.
So does `formats`, for the distance between the misses of two formats."""
MODEL_NOISE = {"decode": 0.03, "prefill": 0.1}
"""What the runs of one model and quantisation miss by together, so that more of them add little."""
RUN_NOISE = {"decode": 0.02, "prefill": 0.1}
BATCH_NOISE = 0.1
"""A batch is priced by extrapolation, and should not overrule a single request."""
NOISE_OF_SPREAD = 0.2
"""The mean of a few rounds is uncertain by about this share of their range."""
TAIL = 2
"""Student's degrees of freedom: a model that is far from all the others loses its pull."""
FEWEST_TO_OUTVOTE = 3
USUAL_GROUP = 4
"""Heads to a KV head. The scale of `kv` itself is about that of such a model."""
ITERATIONS, LONGEST_MOVE = 30, 0.5


def _prior(runs: Sequence[EngineRun], target: DecodeTarget, backend: str) -> Prior:
    if runs[0].phase == scales.PREFILL:
        return PREFILL
    if any(run.build for run in runs):
        return CALIBRATED
    return ASSUMED if backend == "cpu" or target.source == "assumed" else CATALOGUED


def _noise(run: EngineRun) -> float:
    usual = BATCH_NOISE if run.step.requests > 1 else RUN_NOISE[run.phase]
    return max(usual, NOISE_OF_SPREAD * (run.spread or 0))


def _widened(prior: Prior, models: list[list[EngineRun]], misses: list[float]) -> Prior:
    """`misses` has the logarithm of each model's real time over its unfitted one."""
    by_format = defaultdict(list)
    for (run, *_), miss in zip(models, misses, strict=True):
        by_format[frozenset(scales.major_formats(run.step))].append(miss)
    typical = [median(each) for each in by_format.values()]
    return prior._replace(
        shared=max(prior.shared, SHARE_OF_MISS * (abs(median(misses)) - USUAL_MISS)),
        formats=max(prior.formats, SHARE_OF_MISS * (max(typical) - min(typical) - USUAL_MISS)),
    )


def _variants(runs: Sequence[EngineRun], prior: Prior) -> list[tuple[Counter[str], float]]:
    """The sets of variants that the runs can compare: how many runs have each, and their spread."""
    term = next(iter(prior.terms))
    formats = Counter(
        scales.scale_name(term, name) for run in runs for name in scales.major_formats(run.step)
    )
    states = Counter(name for run in runs for name in scales.variant_shares(run.step, "state"))
    halves = Counter({scales.KV_READS: 1, scales.KV_HEADS: USUAL_GROUP})
    # The scale of `launches` itself stays that of a dense model.
    launches = Counter({scales.KERNELS: 1, scales.ROUTING: 0})
    sets = [
        (formats, prior.formats),
        (states, prior.terms.get("state", 0)),
        (halves, prior.attention),
        (launches, prior.routing),
    ]
    return [(counts, spread) for counts, spread in sets if len(counts) > 1 and spread]


class _Problem:
    """The scales' logarithms are `basis` times a vector of standard scores."""

    def __init__(
        self, runs: Sequence[EngineRun], terms: Terms, target: DecodeTarget, prior: Prior
    ) -> None:
        variants = _variants(runs, prior)
        self.terms = list(prior.terms)
        self.names = [*self.terms, *(name for counts, _ in variants for name in sorted(counts))]
        self.basis = np.zeros((len(self.names), len(self.names) + 1))
        end = len(self.terms)
        self.basis[:end, :end] = np.diag(list(prior.terms.values()))
        self.basis[:end, -1] = prior.shared
        for counts, spread in variants:
            weights = np.array([counts[name] for name in sorted(counts)]) / counts.total()
            start, end = end, end + len(counts)
            self.basis[start:end, start:end] = spread * (np.eye(len(counts)) - weights)

        # By run, term and scale. A term's own column has the part that no variant's scale covers.
        self.parts = np.zeros((len(runs), len(self.terms), len(self.names)))
        self.least = np.zeros(self.parts.shape[:2])
        for row, (run, seconds) in enumerate(zip(runs, terms, strict=True)):
            least = scales.least_seconds(run.step, target)
            for column, term in enumerate(self.terms):
                self.least[row, column] = min(least.get(term, 0), seconds[term])
                for variant, share in (scales.variant_shares(run.step, term) or {term: 1}).items():
                    name = scales.nearest_scale(term, variant, self.names) or term
                    self.parts[row, column, self.names.index(name)] += share * seconds[term]

    def seconds_and_slopes(self, scores: Array) -> tuple[Array, Array]:
        """Each run's time, and the slopes of its logarithm by score."""
        factors, count = np.exp(self.basis @ scores), len(self.terms)
        by_variant = np.concatenate([np.ones(count), factors[count:]])
        parts = self.parts * factors[:count, None] * by_variant
        by_term = parts.sum(axis=2)
        seconds = np.maximum(by_term, self.least).sum(axis=1)
        parts[by_term < self.least] = 0
        slopes = np.hstack([parts.sum(axis=2), parts.sum(axis=1)[:, count:]])
        return seconds, slopes @ self.basis / seconds[:, None]


def most_probable(
    runs: Sequence[EngineRun], terms: Terms, target: DecodeTarget, backend: str
) -> dict[str, float]:
    """Gauss-Newton, for runs of one phase."""
    real = np.array([1 / run.tok_s for run in runs])
    precision = np.array([_noise(run) for run in runs]) ** -2
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[run.model, run.quant].append(index)
    misses = np.log(real / [sum(each.values()) for each in terms])
    prior = _widened(
        _prior(runs, target, backend),
        [[runs[index] for index in members] for members in groups.values()],
        [median(misses[members]) for members in groups.values()],
    )
    problem = _Problem(runs, terms, target, prior)
    scores = np.zeros(problem.basis.shape[1])
    for iteration in range(ITERATIONS):
        seconds, slopes = problem.seconds_and_slopes(scores)
        rows = np.column_stack([slopes, np.log(real / seconds)])
        sums = np.zeros((len(scores) + 1,) * 2)
        for members in groups.values():
            weighted = rows[members].T * precision[members]
            along = weighted.sum(axis=1)
            together = MODEL_NOISE[runs[0].phase] ** -2 + precision[members].sum()
            own = weighted @ rows[members] - np.outer(along, along) / together
            # Outliers can be told only once the scales are near. Each of calibration's models is
            # the only evidence of something, so none is outvoted.
            judged = iteration >= ITERATIONS // 3 and len(groups) >= FEWEST_TO_OUTVOTE
            distance = own[-1, -1] if judged and not runs[members[0]].build else 0
            sums += own * min((TAIL + len(members)) / (TAIL + distance), 1)
        move = np.linalg.solve(sums[:-1, :-1] + np.eye(len(scores)), sums[:-1, -1] - scores)
        scores += move / max(np.abs(problem.basis @ move).max() / LONGEST_MOVE, 1)
    logs = zip(problem.names, problem.basis @ scores, strict=True)
    return {name: float(f"{math.exp(log):.4g}") for name, log in logs if name != scales.KERNELS}
