"""The fire drill: every fault on every engine of a private server."""

import dataclasses
import importlib.metadata
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_safe_sampler import settings
from vllm_safe_sampler.check.audits import AUDIT_FAULT
from vllm_safe_sampler.check.client import Engine
from vllm_safe_sampler.check.faults import FAULTS, Fault, Scene
from vllm_safe_sampler.check.pooling import POOLING_FAULTS, PoolingScene
from vllm_safe_sampler.check.results import (
    HOLDS,
    Check,
    DrillError,
    NotPlantedError,
    Outcome,
    Report,
)
from vllm_safe_sampler.check.server import private_server


def run_drill(vllm_args: list[str], progress: Callable[[str], None]) -> Report:
    """Under the settings in the environment. Keeps the server's log unless all holds."""
    with tempfile.NamedTemporaryFile(prefix="drill-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    try:
        report = _drill(vllm_args, log, progress)
    except DrillError as error:
        raise DrillError(f"{error}\nThe server's log is in {log}") from error
    except KeyboardInterrupt:
        log.unlink()
        raise
    if report.exit_code != HOLDS:
        return dataclasses.replace(report, log=str(log))
    log.unlink()
    return report


def _drill(vllm_args: list[str], log: Path, progress: Callable[[str], None]) -> Report:
    policy = settings.policy()
    if settings.audits():
        os.environ[settings.AUDIT] = "1"  # Or the spoiled request would hardly be picked.
    progress(f"Starting a private server, policy {policy}")
    with private_server(vllm_args, log) as (http, launch):
        engines = [Engine(http, rank) for rank in range(launch.num_engines)]
        checks = plant_all(engines, launch.has_tokenizer, progress)
    return Report(
        model=launch.model,
        vllm=importlib.metadata.version("vllm"),
        policy=policy,
        dtype=engines[0].model.dtype,
        num_engines=len(engines),
        ranks_per_engine=engines[0].num_ranks,
        left_out=launch.left_out,
        checks=checks,
    )


def plant_all(
    engines: list[Engine], has_tokenizer: bool, progress: Callable[[str], None]
) -> list[Check]:
    scenes: Sequence[Scene | PoolingScene]
    faults: Sequence[Fault]
    if engines[0].model.pools:  # vLLM lets no pooling request choose its engine.
        scenes, faults = [PoolingScene(engines[0])], POOLING_FAULTS
    else:
        is_strict = settings.policy() == settings.Policy.STRICT
        scenes, faults = [Scene(engine, has_tokenizer, is_strict) for engine in engines], FAULTS
        if settings.audits():  # First, before a fault has started canaries, which are audited too.
            faults = AUDIT_FAULT, *faults
    checks = []
    for fault in faults:
        progress(f"Planting: {fault.title}")
        checks += [_check(fault, scene) for scene in scenes]
    return checks


def _check(fault: Fault, scene: Scene | PoolingScene) -> Check:
    engine = scene.engine
    promised = (scene.is_strict and fault.strict_promise) or fault.promise
    try:
        if engine.status("/health") != 200:
            raise NotPlantedError("the engine died earlier")
        happened, held = fault.run(scene)
        outcome = Outcome.HELD if held else Outcome.BROKEN
    except (NotPlantedError, DrillError) as error:
        happened, outcome = str(error), Outcome.NOT_PLANTED
        if isinstance(error, DrillError) and engine.status("/health") != 200:
            happened, outcome = f"The engine is dead: {error}", Outcome.BROKEN
    return Check(fault.run.__name__, fault.title, engine.rank, promised, happened, outcome)
