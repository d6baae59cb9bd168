"""Drawing one row's token from its summary, without sorting or masking the row.

Tokens rank by logit, then by lowest id, and the filters keep a prefix of that order. So take
the Gumbel winner of a longer prefix: if the filters keep it, it is their winner too. If not,
all that they keep ranks ahead of it, and that shorter prefix is next. A round succeeds with
the probability of what is kept, so top-p 0.9 takes 1.1 rounds on average.

A prefix is named by its `edge`, a (logit, id) pair: it holds the tokens that rank ahead of it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_safe_sampler.sampling.gpu import constants as const
from vllm_safe_sampler.sampling.gpu.judge import is_huge, load_logits
from vllm_safe_sampler.sampling.gpu.noise import gumbel, token_hash
from vllm_safe_sampler.sampling.gpu.summary import field, group_ids, load_field, scale, weight


class Row(NamedTuple):
    logits_ptr: tl.tensor
    id_stride: tl.tensor
    vocab_size: tl.tensor
    summary_ptr: tl.tensor
    temperature: tl.tensor
    top: tl.tensor  # The largest logit, which is finite.
    min_p_floor: tl.tensor  # After `scale`.


@triton.jit
def draw(logits_ptr, id_stride, vocab_size, summary_ptr, temperature, top, GROUPS: tl.constexpr):
    top_k = tl.load(summary_ptr + const.TOP_K).to(tl.int32)
    top_p = tl.load(summary_ptr + const.TOP_P)
    min_p = tl.load(summary_ptr + const.MIN_P)
    stream = tl.load(summary_ptr + const.STREAM).to(tl.uint32, bitcast=True)
    scaled_top = scale(top, top, temperature)
    min_p_floor = tl.minimum(scaled_top + tl.log(min_p), scaled_top)
    row = Row(logits_ptr, id_stride, vocab_size, summary_ptr, temperature, top, min_p_floor)

    edge, edge_id = tl.cast(const.LOWEST, tl.float32), tl.cast(vocab_size, tl.int32)
    if top_k < vocab_size:
        edge = _kth_group_top(row, top_k, GROUPS)
    mass_limit = tl.cast(const.INF, tl.float32)
    if top_p < 1:
        if (top_k < vocab_size) | (min_p > 0):
            edge, mass = _cut_top_k(row, top_k, edge, GROUPS)
        else:
            mass = _whole_mass(row, GROUPS)
        mass_limit = top_p * mass

    searching = tl.cast(True, tl.int1)
    while searching:
        edge_id = _gumbel_winner(row, stream, edge, edge_id, GROUPS)
        searching = (top_k < vocab_size) | (top_p < 1)
        if searching:
            edge = load_logits(logits_ptr, id_stride, edge_id, True)
            num_listed = _list_groups(row, edge, edge_id, GROUPS)
            rank, mass_ahead, _, _ = _tally(row, num_listed, edge, edge_id, GROUPS)
            searching = (rank > 0) & ((rank >= top_k) | (mass_ahead >= mass_limit))
    return edge_id


@triton.jit
def _gumbel_winner(row, stream, edge, edge_id, GROUPS: tl.constexpr):
    """Branch and bound: each lane reads its most promising group, until none can win."""
    depths = tl.arange(0, GROUPS // const.LANES)[:, None]
    lanes = tl.arange(0, const.LANES)
    # Likely tokens are often neighbours: deal them out.
    groups = depths * const.LANES + lanes[None, :]
    tops = _group_tops(row, groups, GROUPS)
    contending = _is_ahead(tops, groups * const.GROUP, edge, edge_id)
    bounds = load_field(row.summary_ptr, const.BOUNDS, groups, row.vocab_size, -const.INF, GROUPS)
    if is_huge(row.top, row.temperature):  # The first launch could not know to recentre.
        bounds = scale(tops, row.top, row.temperature) + const.MAX_NOISE
    margin = 1e-4 + 1e-6 * tl.abs(bounds)  # Well over the rounding of a bound and of a score.
    bounds = tl.where(contending & (bounds > -const.INF), bounds + margin, -const.INF)

    best, winner = tl.cast(-const.INF, tl.float32), tl.cast(0, tl.int32)
    while tl.max(bounds) > -const.INF:
        lane_bounds, picks = tl.max(bounds, 0, return_indices=True)
        ids, logits = _read_groups(row, picks * const.LANES + lanes, lane_bounds > -const.INF)
        scores = scale(logits, row.top, row.temperature) + gumbel(token_hash(stream, ids))
        scores = tl.where(_is_ahead(logits, ids, edge, edge_id), scores, -const.INF)
        score = tl.max(scores)
        token = tl.min(tl.where(scores == score, ids, row.vocab_size))
        if _is_ahead(score, token, best, winner):
            best, winner = score, token
        bounds = tl.where((depths == picks[None, :]) | (bounds < best), -const.INF, bounds)
    return winner


@triton.jit
def _kth_group_top(row, top_k, GROUPS: tl.constexpr):
    """At most the k-th largest logit, since k groups reach it, and seldom far below."""
    tops = _group_tops(row, tl.arange(0, GROUPS), GROUPS)
    low, high = tl.cast(const.LOWEST, tl.float32), row.top
    while low < high:
        middle = _middle(low, high)
        if tl.sum((tops >= middle).to(tl.int32)) >= top_k:
            low = tl.min(tl.where(tops >= middle, tops, const.INF))
        else:
            high = tl.max(tl.where(tops >= middle, -const.INF, tops))
    return low


@triton.jit
def _cut_top_k(row, top_k, low, GROUPS: tl.constexpr):
    """The k-th largest logit, given a lower bound, and the mass that min-p and top-k leave."""
    num_listed = _list_groups(row, low, row.vocab_size, GROUPS)
    high = tl.where(top_k < row.vocab_size, row.top, low)
    while low < high:
        count, _, last_in, first_out = _tally(
            row, num_listed, _middle(low, high), row.vocab_size, GROUPS
        )
        if count >= top_k:
            low = last_in
        else:
            high = first_out
    count, mass, _, _ = _tally(row, num_listed, low, 0, GROUPS)
    return low, mass + (top_k - count) * weight(low, row.top, row.temperature)


@triton.jit
def _middle(low, high):
    """Above `low` and at most `high`. Both bisections then move on to a logit that occurs."""
    middle = 0.5 * low + 0.5 * high
    return tl.where(middle > low, middle, high)


@triton.jit
def _whole_mass(row, GROUPS: tl.constexpr):
    groups = tl.arange(0, GROUPS)
    tops = _group_tops(row, groups, GROUPS)
    masses = load_field(row.summary_ptr, const.MASS, groups, row.vocab_size, 0.0, GROUPS)
    return tl.sum(masses * weight(tops, row.top, row.temperature))


@triton.jit
def _list_groups(row, edge, edge_id, GROUPS: tl.constexpr):
    """List, for `_tally`, the groups that may hold a token ahead of the edge. Returns how many."""
    groups = tl.arange(0, GROUPS)
    wanted = _is_ahead(_group_tops(row, groups, GROUPS), groups * const.GROUP, edge, edge_id)
    places = tl.cumsum(wanted.to(tl.int32), 0) - 1
    tl.debug_barrier()  # Every warp is done with the previous list,
    tl.store(field(row.summary_ptr, const.LISTED, GROUPS) + places, groups, wanted)
    tl.debug_barrier()  # and sees all of this one.
    return tl.sum(wanted.to(tl.int32))


@triton.jit
def _tally(row, num_listed, edge, edge_id, GROUPS: tl.constexpr):
    """The number and mass of listed tokens ahead of the edge, and the logit on each side of it."""
    counts = tl.zeros([const.BATCH, const.GROUP], tl.int32)
    masses = tl.zeros([const.BATCH, const.GROUP], tl.float32)
    last_in = tl.full([const.BATCH, const.GROUP], const.INF, tl.float32)
    first_out = tl.full([const.BATCH, const.GROUP], -const.INF, tl.float32)
    for start in range(0, num_listed, const.BATCH):
        places = start + tl.arange(0, const.BATCH)
        listed = places < num_listed
        groups = tl.load(field(row.summary_ptr, const.LISTED, GROUPS) + places, listed, other=0.0)
        ids, logits = _read_groups(row, groups.to(tl.int32), listed)
        ahead = _is_ahead(logits, ids, edge, edge_id)
        counts += ahead.to(tl.int32)
        masses += tl.where(ahead, weight(logits, row.top, row.temperature), 0.0)
        last_in = tl.minimum(last_in, tl.where(ahead, logits, const.INF))
        first_out = tl.maximum(first_out, tl.where(ahead, -const.INF, logits))
    return tl.sum(counts), tl.sum(masses), tl.min(last_in), tl.max(first_out)


@triton.jit
def _group_tops(row, groups, GROUPS: tl.constexpr):
    tops = load_field(row.summary_ptr, const.TOPS, groups, row.vocab_size, -const.INF, GROUPS)
    return _after_min_p(row, tops)


@triton.jit
def _read_groups(row, groups, wanted):
    ids = group_ids(groups)
    mask = wanted[:, None] & (ids < row.vocab_size)
    return ids, _after_min_p(row, load_logits(row.logits_ptr, row.id_stride, ids, mask))


@triton.jit
def _after_min_p(row, logits):
    return tl.where(scale(logits, row.top, row.temperature) >= row.min_p_floor, logits, -const.INF)


@triton.jit
def _is_ahead(logits, ids, edge, edge_id):
    return (logits > edge) | ((logits == edge) & (ids < edge_id))
