"""Keeps a faulty pass's routing out of later replies, under `--enable-return-routed-experts`.

vLLM files routing under the hashes of its tokens, and the first pass to do so wins. Without
this, the retry and every later request with that prefix would return the routing of NaN.
"""

from collections.abc import Iterable
from typing import Any

from typing_extensions import override
from vllm.distributed.aux_output_connector import worker as stock
from vllm.distributed.aux_output_connector.store import BlockObject, BlockObjectStore

from vllm_safe_sampler.attach.seams import adopt


def distrust(step: stock.PendingAuxOutput, good_rows: dict[str, int]) -> None:
    """Call before vLLM files `step`. Each of these requests has so many good rows in it."""
    connector = step.connector
    with connector._lock:
        if not step.runs:
            # Those who share its blocks read them before their own verdict, so they must exist.
            if not isinstance(store := connector._store._store, _CorrectableStore):
                adopt(store, _CorrectableStore).set_up()
            for req_id in good_rows:
                state = connector._requests[req_id]
                state.aux_output_keys = _FaultyKeys(state.aux_output_keys)
        else:
            # An object store never overwrites, so faulty rows must not reach it.
            for req_id, position, _, _, rows in step.kept_rows():
                if req_id in good_rows:
                    if good_rows[req_id]:
                        step.runs[req_id].add(position, rows[: good_rows[req_id]])
                    adopt(step.runs[req_id], _EndedRun)


class _FaultyKey(str):
    """Tells the store's thread that the rows under this key come from a faulty pass."""


class _FaultyKeys(list[str]):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _FaultyKey(found) if isinstance(found, str) else found


class _CorrectableStore(BlockObjectStore):
    """Lets any later pass replace the rows of a faulty one."""

    _faulty_keys: set[str] | None = None  # The store's thread may be in `put` before `set_up`.

    def set_up(self) -> None:
        self._faulty_keys = set()

    @override
    def put(self, objects: list[BlockObject], **references: Iterable[str]) -> None:
        if (faulty_keys := self._faulty_keys) is None:
            return super().put(objects, **references)
        for block in objects:
            slot = self._slots.get(block.key)
            if slot is None or block.key in faulty_keys:
                faulty_keys.discard(block.key)
                if isinstance(block.key, _FaultyKey):
                    faulty_keys.add(block.key)
                if slot is not None:
                    start = slot * self.object_nbytes
                    self._arena[start : start + self.object_nbytes] = block.payload
        super().put(objects, **references)
        if len(faulty_keys) > len(self._slots):  # Forget those that vLLM has evicted.
            faulty_keys.intersection_update(self._slots)


class _EndedRun(stock._ObjectRun):
    __slots__ = ()

    @override
    def add(self, token_start: int, rows: Any) -> None:
        """Takes no more rows, so no object that needs them is ever ready to write."""
