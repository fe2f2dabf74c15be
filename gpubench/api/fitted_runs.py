"""An engine's runs beside their predictions, as `fit` and `calibrate --engine` report them."""

from collections.abc import Iterable

from msgspec import Struct

from gpubench.decode import adjust
from gpubench.decode.target import DecodeTarget
from gpubench.engines import find_engine
from gpubench.profile import EngineFit, EngineRun

POOR_FIT = 0.15  # Assumed: about three times the usual error after a fit.


class FittedRun(Struct, kw_only=True, frozen=True):
    engine: str
    backend: str
    model: str
    quant: str
    kv_type: str
    phase: str
    context: int
    prompt: int
    batch: int
    new: bool
    """The profile did not have this run before."""
    tok_s: float
    """What the engine reached."""
    spread: float | None = None
    """Of a run that `calibrate` made: its fastest round less its slowest, over the median."""
    before_tok_s: float
    after_tok_s: float
    """The predictions of the target as it was given, and of the new profile."""


def _fitted_run(run: EngineRun, fitted: EngineFit, target: DecodeTarget) -> FittedRun:
    engine, backend = find_engine(fitted.engine), fitted.backend
    earlier = target.fit(engine, backend)
    return FittedRun(
        engine=fitted.engine,
        backend=fitted.backend,
        model=run.model,
        quant=run.quant,
        kv_type=run.kv_type,
        phase=run.phase,
        context=run.context,
        prompt=run.prompt,
        batch=run.step.requests,
        new=not earlier or all(run.id != old.id for old in earlier.runs),
        tok_s=run.tok_s,
        spread=run.spread,
        before_tok_s=adjust.tok_s(run, target, engine, backend, earlier.scales if earlier else {}),
        after_tok_s=adjust.tok_s(run, target, engine, backend, fitted.scales),
    )


def fitted_runs(fits: Iterable[EngineFit], before: DecodeTarget) -> list[FittedRun]:
    return [_fitted_run(run, fit, before) for fit in fits for run in fit.runs]


def poor_fits(runs: list[FittedRun]) -> list[str]:
    return [
        f"{run.model} {run.quant} is still over {POOR_FIT:.0%} off. Check that it ran as "
        "described, with the same engine build as your other runs, on an idle device."
        for run in runs
        if run.new or run.spread is None
        if run.phase == "decode" and abs(run.after_tok_s / run.tok_s - 1) > POOR_FIT
    ]


def set_aside(before: Iterable[EngineFit], after: Iterable[EngineFit]) -> list[str]:
    counted = {run.id for fit in before for run in fit.runs}
    return [
        f"Runs of another {fit.engine} build no longer count: "
        f"{count} moved to `set_aside` in the profile."
        for fit in after
        if (count := sum(run.id in counted for run in fit.set_aside))
    ]
