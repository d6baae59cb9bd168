"""Sends cases to a server."""

import contextlib
import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx

from scripts.harness.fuzz.cases import PROMPT, Case
from scripts.harness.fuzz.outcomes import DEAD, FAILED, REFUSED, SERVED, Outcome
from scripts.harness.server import serve

CLIENTS = 12
SHORT_CONTEXT = "--max-model-len=16"  # A case that loses its max_tokens soon ends.
WORKER_PROCESSES = "--distributed-executor-backend=mp"
HEALTHY = Case("/v1/completions", {"prompt": PROMPT, "max_tokens": 1}, {})
# The server drops a connection after a 500, which would fail the next case on it.
_HEADERS = {"content-type": "application/json", "connection": "close"}
_ANSWER_KEYS = ("text", "content", "delta", "token_ids", "finish_reason", "stop_reason")


def send_all(server, cases):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda case: send(server, case), cases))


def send(server, case):
    try:
        reply = server.http.post(
            case.route,
            content=json.dumps(_body(case)),
            headers=_HEADERS,
        )
    except httpx.TransportError as error:
        return Outcome(FAILED if server.is_alive() else DEAD, repr(error))
    if reply.status_code != 200:
        return _error(reply.status_code, reply.text)
    events = re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)
    documents = [json.loads(text) for text in events or [reply.text]]
    for document in documents:
        if error := document.get("error") or (document.get("type") == "error" and document):
            return _error(error.get("code"), json.dumps(error))
    answer = defaultdict(str)
    _collect(documents, 0, answer)
    return Outcome(SERVED, dict(answer))


class StockServer(contextlib.ExitStack):
    """A server under policy `off`, which is started again when a case has killed it."""

    def __init__(self, model):
        super().__init__()
        self._model, self._server, self.starts = model, None, 0

    def send_all(self, cases, batch=100):
        outcomes = []
        for start in range(0, len(cases), batch):
            if self._server is None:
                arguments = (self._model, SHORT_CONTEXT, "--safe-sampler-policy=off")
                self._server = self.enter_context(serve(*arguments))
                self.starts += 1
            part = send_all(self._server, cases[start : start + batch])
            if send(self._server, HEALTHY).kind != SERVED:
                part = [Outcome(DEAD) if it.kind == FAILED else it for it in part]
                self.close()
                self._server = None
            outcomes += part
        return outcomes


def kills_stock(case, ours):
    """Each restart takes half a minute, so the known ways are left to the offline fuzz."""
    fields = {name.rpartition(".")[2]: value for name, value in case.changes.items()}
    integers = [fields[name] for name in ("seed", "max_tokens") if type(fields.get(name)) is int]
    past_a_table = ours.kind == REFUSED and "may hold at most" in ours.detail
    return past_a_table or (ours.kind == SERVED and any(it >= 2**31 - 1 for it in integers))


def _body(case):
    body = {}
    for name, value in (case.healthy | case.changes).items():
        outer, _, inner = name.partition(".")
        if not inner:
            body[name] = value
        elif isinstance(body.get(outer, {}), dict):
            body[outer] = {**body.get(outer, {}), inner: value}
    return body


def _error(status, text):
    # 501 is how vLLM says that a feature is not implemented.
    blames_request = status in (*range(400, 500), 501) or re.search(
        "BadRequestError|invalid_request_error", text
    )
    return Outcome(REFUSED if blames_request else FAILED, text)


def _collect(node, index, answer):
    """Joins each choice's pieces, however a stream has cut them."""
    if isinstance(node, list):
        for item in node:
            _collect(item, index, answer)
    elif isinstance(node, dict):
        index = node.get("index", index)
        for key, value in node.items():
            if key in _ANSWER_KEYS and isinstance(value, str | int):
                answer[index, key] += str(value)
            elif key == "token_ids" and value:
                answer[index, key] += "".join(f"{token} " for token in value)
            else:
                _collect(value, index, answer)
