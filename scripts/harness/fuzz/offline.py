"""Runs cases on an offline engine."""

import copy
import enum
import multiprocessing
import typing

import torch

from scripts.harness.fuzz.cases import PROMPT_IDS, sampling_fields
from scripts.harness.fuzz.outcomes import DEAD, FAILED, REFUSED, SERVED, Outcome

BATCH = 16
SHORT_CONTEXT = {"max_model_len": 16}  # A case that loses its max_tokens soon ends.


def run_all(llm, cases):
    batches = (cases[start : start + BATCH] for start in range(0, len(cases), BATCH))
    return [outcome for batch in batches for outcome in run_batch(llm, batch)]


def run_on_copies(llm, cases, batch=BATCH):
    """Each batch gets a fork of an engine in this process, so that a death costs no restart."""
    outcomes = []
    for start in range(0, len(cases), batch):
        part = cases[start : start + batch]
        if found := _run_in_fork(llm, part):
            outcomes += found
        else:
            outcomes += run_on_copies(llm, part, batch // 4) if batch > 1 else [Outcome(DEAD)]
    return outcomes


def run_batch(llm, cases):
    """Raises if the engine dies, or if a refused request has left state behind."""
    from vllm.exceptions import VLLMClientError

    engine, outcomes, answers = llm.llm_engine, {}, {}
    for index, case in enumerate(cases):
        try:
            prompt, params, options = _request(case)
        except Exception as error:  # vLLM's constructors, before any engine is involved.
            outcomes[index] = Outcome(REFUSED, str(error))
            continue
        before = engine.get_num_unfinished_requests()
        try:
            engine.add_request(str(index), prompt, params, **options)
        except Exception as error:
            has_cause = isinstance(error, VLLMClientError | ValueError)
            outcomes[index] = Outcome(REFUSED if has_cause else FAILED, f"{error!r}")
            assert engine.get_num_unfinished_requests() == before, f"state left by {case}"
    while engine.has_unfinished_requests():
        for output in engine.step():
            answers.setdefault(int(output.request_id), []).extend(copy.deepcopy(output.outputs))
    return [outcomes.get(index) or _outcome(answers[index]) for index in range(len(cases))]


def _run_in_fork(llm, cases):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        try:
            sender.send(run_batch(llm, cases))
        except Exception:
            sender.send(None)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(60) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


def _request(case):
    from vllm import SamplingParams

    fields = sampling_fields()
    changes = {
        name: _instance(fields[name], copy.copy(value))
        for name, value in case.changes.items()
        if name in fields
    }
    params = SamplingParams(**case.healthy | ({} if case.set_afterwards else changes))
    for name, value in changes.items() if case.set_afterwards else ():
        setattr(params, name, value)
    options = {name: value for name, value in case.changes.items() if name not in fields}
    prompt = {"type": "token", "prompt_token_ids": list(PROMPT_IDS)}
    return prompt | {"cache_salt": options.pop("cache_salt", None)}, params, options


def _instance(annotation, value):
    """A value becomes the enum, and a dict of arguments the dataclass, that the field holds."""
    if isinstance(annotation, enum.EnumType):
        return annotation(value)
    classes = [it for it in typing.get_args(annotation) if hasattr(it, "__dataclass_fields__")]
    return classes[0](**value) if classes and isinstance(value, dict) else value


def _outcome(completions):
    for completion in completions:
        if completion.finish_reason == "error":
            reason = str(completion.stop_reason)
            blames_request = reason.startswith(("no_allowed_token", "invalid_parameters"))
            return Outcome(REFUSED if blames_request else FAILED, reason)
    last = {it.index: (list(it.token_ids), it.text, it.finish_reason) for it in completions}
    return Outcome(SERVED, last)
