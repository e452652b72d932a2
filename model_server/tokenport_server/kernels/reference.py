"""Every kernel in plain torch, for any device. `select.Kernels` says what each one does."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels import noise
from tokenport_server.kernels.device_batch import DeviceBatch, tiles_of, upload
from tokenport_server.kernels.operands import (
    Activation,
    Heads,
    Matrix,
    Norm,
    Router,
    Routes,
    Stack,
    Stream,
    Terms,
    Weight,
)
from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.reference_recurrent import apply_gate, convolve, delta_rule  # noqa: F401

CAPTURABLE = False  # attention is planned on the host, which also groups the rows

DITHER_HASH = 40503  # 2**16 over the golden ratio, which spreads neighbouring values evenly

_CALL_PAIRS = 1 << 15  # of a row and a key: bounds what one attention call gathers, unless it has a single tile
_WIDENED_WEIGHTS = 1 << 21  # at a time, so that a large matrix is never held wide
_FREE_PADDING = 64  # keys: so few cost less than another call


def linear(x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    if dtype:
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if isinstance(weight, Tensor):
        return functional.linear(x, weight.to(x.dtype), bias)
    if weight.order is not None:
        x, weight = x[:, weight.order], replace(weight, order=None)
    step = max(_WIDENED_WEIGHTS // x.shape[1], 1)
    parts = (weight[first : first + step].float() for first in range(0, len(weight), step))
    product = torch.cat([functional.linear(x, part.to(x.dtype)) for part in parts], dim=1)
    return product if bias is None else product.add_(bias)


def add_norm(stream: Stream, norm: Norm | None) -> tuple[Tensor, Tensor]:
    summed = stream.delta
    if not stream.is_delta:
        wide = _norm(summed.float(), stream.post_norm) * stream.scale
        if stream.residual is not None:
            wide += stream.residual
        if stream.stream_scale is not None:
            wide *= stream.stream_scale
        summed = wide.to(summed.dtype)
    return _norm(summed.float(), norm).to(summed.dtype) if norm else summed, summed


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, up_offset, limit = activation
    gate, up = gate_up.float().chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * torch.sigmoid(gate * (slope + cubic * gate * gate)) * (up + up_offset)).to(gate_up.dtype)


def add_norm_linear(stream: Stream, norm: Norm | None, matrix: Matrix) -> tuple[Tensor, Tensor]:
    normed, summed = add_norm(stream, norm)
    return linear(normed, *matrix), summed


def add_norm_mlp(
    stream: Stream, norm: Norm | None, gate_up: Matrix, down: Matrix, activation: Activation
) -> tuple[Tensor, Tensor]:
    product, summed = add_norm_linear(stream, norm, gate_up)
    return linear(activate(product, activation), *down), summed


def route(logits: Tensor, router: Router) -> Routes:
    def best(values: Tensor, count: int) -> Tensor:
        return values.sort(dim=1, descending=True, stable=True).indices[:, :count]

    scores = logits.sigmoid() if router.sigmoid else logits.softmax(dim=1)
    ranks = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.groups:
        by_group = ranks.unflatten(1, (router.groups, -1))
        merits = by_group.topk(min(2, by_group.shape[2])).values.sum(dim=2)
        ruled_out = torch.full_like(merits, -torch.inf).scatter_(1, best(merits, router.top_groups), 0)
        ranks = (by_group + ruled_out[..., None]).flatten(1)
    chosen = best(ranks, router.top_k)
    weights = scores.gather(1, chosen)
    if router.normalize:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    if router.expert_scales is not None:
        weights *= router.expert_scales[chosen]
    return Routes(chosen.int(), weights * router.scale)


def mix_experts(
    x: Tensor, routes: Routes, gate_up: Stack, down: Stack, activation: Activation, shared: Tensor | None
) -> Tensor:
    rows, top_k = routes.experts.shape
    outputs = x.new_empty(rows * top_k, down.outputs)
    for expert, choices in group(routes.experts.flatten(), gate_up.matrices).items():
        product = linear(x[choices // top_k], *_of_stack(gate_up, expert))
        outputs[choices] = linear(activate(product, activation), *_of_stack(down, expert))
    mixed = (outputs.unflatten(0, (rows, top_k)) * routes.weights[..., None]).sum(dim=1)
    return (mixed if shared is None else mixed + shared).to(x.dtype)


def group(keys: Tensor, count: int) -> dict[int, Tensor]:
    members = keys.argsort().split(keys.bincount(minlength=count).tolist())  # waits for the device
    return {key: rows for key, rows in enumerate(members) if len(rows)}


def add_terms(product: Tensor, x: Tensor, terms: Terms, groups: dict[int, Tensor]) -> None:
    for slot in groups.keys() & terms.by_slot.keys():
        (a, b), rows = terms.by_slot[slot], groups[slot]
        product[rows] = with_term(product[rows], x[rows] @ a.T @ b)


def with_term(product: Tensor, term: Tensor) -> Tensor:
    """Their sum, by stochastic rounding, with a hash of the product in place of a random number.

    Light training gives a term below half of a 16-bit product's step. Rounding to the nearest would always drop it.
    """
    if product.itemsize > 2:
        return (product + term).to(product.dtype)
    dropped = 16 if product.dtype == torch.bfloat16 else 13  # of a float32's bits
    total = product.float() + term
    noise = ((product.view(torch.int16).int() & 0x7FFF) * DITHER_HASH & 0xFFFF) >> (16 - dropped)
    cut = ((total.view(torch.int32) + noise) & -(1 << dropped)).view(torch.float32)
    return torch.where(total.isnan(), total, cut).to(product.dtype)


def store(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, batch: DeviceBatch, kind: int = 0
) -> None:
    for rows, cache in ((keys, key_cache), (values, value_cache)):
        if cache.itemsize == 1:  # torch cannot index FP8, and would make NaN of what is too large for it
            most = torch.finfo(cache.dtype).max
            rows, cache = rows.clamp(-most, most).to(cache.dtype).view(torch.uint8), cache.view(torch.uint8)
        cache.view(-1, *cache.shape[2:])[batch.slots[kind]] = rows.to(cache.dtype)


def mean_squares(qkv: Tensor, sizes: tuple[int, int], widths: tuple[int, int]) -> Tensor:
    parts = qkv[:, : sum(sizes)].float().square().split(list(sizes), dim=1)
    return torch.stack([part.sum(dim=1) / width for part, width in zip(parts, widths, strict=True)], dim=1)


def rope_store(
    qkv: Tensor,
    heads: Heads,
    squares: Tensor | None,
    rotations: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: DeviceBatch,
    kind: int = 0,
) -> Tensor:
    def prepared(x: Tensor, norm: Norm | None, column: int | None) -> Tensor:
        """`column` is of `squares`. Values have none, and are not turned."""
        x = _norm(x, norm, None if squares is None or column is None else squares[:, column, None, None])
        x = x.clamp(-heads.clip, heads.clip) if heads.clip else x
        if rotations is None or column is None:
            return x
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    by_head = qkv.float().unflatten(1, (-1, key_cache.shape[3]))
    if not heads.borrows:
        keys, values = by_head[:, heads.queries :].chunk(2, dim=1)
        keys, values = prepared(keys, heads.key_norm, 1), prepared(values, heads.value_norm, None)
        store(keys, values, key_cache, value_cache, batch, kind)
    queries = prepared(by_head[:, : heads.queries], heads.query_norm, 0)
    if heads.query_growth:
        periods = batch.positions[:, None, None] // heads.growth_period
        queries = queries * (1 + heads.query_growth * periods.float().log1p())
    return queries.to(qkv.dtype)


def attend(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: DeviceBatch,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    kind: int = 0,
    last_seen: Tensor | None = None,
) -> Tensor:
    kv_heads, head_dim = key_cache.shape[2:]
    if (plan := (window, kind, last_seen is not None)) not in batch.plans:
        batch.plans[plan] = _plan(batch, *plan)
    out = queries.new_empty(queries.shape)
    for call in batch.plans[plan]:
        tiles, rows = call.query_positions.shape
        keys, values = (
            _read(cache, call.slots, queries.dtype).view(tiles, -1, kv_heads, head_dim).transpose(1, 2)
            for cache in (key_cache, value_cache)
        )
        # The heads that share a key become more rows of it, so that no key is repeated.
        shared = queries.index_select(0, call.rows).to(keys.dtype).reshape(tiles, rows, kv_heads, -1, head_dim)
        positions = call.query_positions.repeat_interleave(shared.shape[3], dim=1)[:, None, :, None]
        last = call.query_positions if last_seen is None else last_seen[call.rows].view(tiles, rows)
        visible = call.key_positions <= last.repeat_interleave(shared.shape[3], dim=1)[:, None, :, None]
        if window:
            visible &= call.key_positions > positions - window
        by_row = None if sinks is None else sinks.view(kv_heads, -1).repeat(1, rows)[..., None]
        mixed = _attention(shared.transpose(1, 2).flatten(2, 3), keys, values, visible, scale, softcap, by_row)
        out[call.rows] = mixed.unflatten(2, (rows, -1)).transpose(1, 2).reshape(-1, *out.shape[1:]).to(out.dtype)
    return out


def least_kept(
    logits: Tensor, top: Tensor, inverse_temp: Tensor, top_k: NDArray[np.float64], top_p: NDArray[np.float64]
) -> Tensor:
    ranked = np.flatnonzero(np.isfinite(top_k) | np.isfinite(top_p))
    counts = np.minimum(top_k[ranked], logits.shape[1]).astype(np.int64)
    rows, last = upload(np.array([ranked, counts - 1]), logits.device)
    mass = upload(top_p[ranked, None].astype(np.float32), logits.device)
    floor = torch.full_like(top, -torch.inf)
    logits, top, inverse_temp, last = logits[rows], top[rows, None], inverse_temp[rows, None], last[:, None]
    ordered = logits.topk(int(counts.max()), dim=1).values
    # The total is over the whole row, since ties with the k-th logit count too.
    logits.masked_fill_(logits < ordered.gather(1, last), -torch.inf)
    total = logits.sub_(top).mul_(inverse_temp).exp_().sum(dim=1, keepdim=True)
    sums = (ordered - top).mul_(inverse_temp).exp_().cumsum(dim=1)
    short = (sums < mass * total).sum(dim=1, keepdim=True)
    floor[rows] = ordered.gather(1, short.minimum(last))[:, 0]
    return floor


def pick(logits: Tensor, top: Tensor, floor: Tensor, inverse_temp: Tensor, min_p: Tensor, key: Tensor) -> Tensor:
    dropped = logits < floor[:, None]
    weights = logits.sub_(top[:, None]).mul_(inverse_temp[:, None]).exp_()
    weights.masked_fill_(dropped | (weights < min_p[:, None]), 0)
    return weights.div_(_waits(key, logits.shape[1])).argmax(dim=1)


def _waits(key: Tensor, vocab: int) -> Tensor:
    """torch has no shifts without a sign, so each is masked."""
    tokens = torch.arange(vocab, dtype=torch.int32, device=key.device)
    bits = tokens * _signed(noise.TOKEN_STEP) + key.int()[:, None] * _signed(noise.KEY_STEP)
    for shift, mixer in (16, noise.FIRST_MIXER), (15, noise.SECOND_MIXER):
        bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 32 - shift) - 1)).mul_(_signed(mixer))
    uniforms = (bits >> 1).bitwise_and_(2**31 - 1).float().add_(0.5).mul_(noise.UNIT).clamp_(max=noise.BELOW_ONE)
    return uniforms.neg_().log1p_().neg_().masked_fill_(key[:, None] < 0, 1)


def _signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)


def _norm(x: Tensor, norm: Norm | None, squares: Tensor | None = None) -> Tensor:
    """Of float32. With `squares`, the norm spans the last two dimensions."""
    if norm is None:
        return x
    spanned = x.shape[-1:] if squares is None else x.shape[-2:]
    squares = x.square().sum(dim=-1, keepdim=True) / norm.width if squares is None else squares
    normed = x * torch.rsqrt(squares + norm.epsilon)
    return normed if norm.weight is None else normed * norm.weight.view(spanned)


def _of_stack(stack: Stack, index: int) -> Matrix:
    outputs = slice(index * stack.outputs, (index + 1) * stack.outputs)
    weight = stack.weight[outputs]
    if isinstance(weight, Packed) and stack.orders is not None:
        weight = replace(weight, order=stack.orders[index])
    return Matrix(weight, None if stack.bias is None else stack.bias[outputs])


def _read(cache: Tensor, slots: Tensor, wide: torch.dtype) -> Tensor:
    if cache.itemsize > 1:
        return cache.flatten(0, 1).index_select(0, slots)
    return cache.view(torch.uint8).flatten(0, 1).index_select(0, slots).view(cache.dtype).to(wide)


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    if not softcap and sinks is None:
        return functional.scaled_dot_product_attention(queries, keys, values, attn_mask=visible, scale=scale)
    scores = queries.float() @ keys.float().mT * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill_(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., : keys.shape[2]].to(values.dtype) @ values


@dataclass(frozen=True, slots=True)
class _Call:
    """Tiles with equally many rows and about as many keys, which share one attention call."""

    rows: Tensor  # [tiles * rows]
    slots: Tensor  # [tiles * keys]
    query_positions: Tensor  # [tiles, rows]
    key_positions: Tensor  # [tiles, 1, 1, keys]


def _plan(batch: DeviceBatch, window: int, kind: int, both_ways: bool) -> list[_Call]:
    tiles = tiles_of(batch.host)
    rows, positions = tiles[:, 1], tiles[:, 2]
    first_keys = np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)
    last_keys = positions + rows - 1
    if both_ways and (images := batch.host.images) and images.last_seen is not None:
        last_keys = images.last_seen[tiles[:, 0] + rows - 1]
    spans = last_keys + 1 - first_keys
    calls, waiting = [], np.lexsort((-spans, rows))
    while len(waiting):
        height, width = rows[waiting[0]], spans[waiting[0]]
        alike = (rows[waiting] == height) & (spans[waiting] + _FREE_PADDING >= width * 3 // 4)
        taken, waiting = np.split(waiting, [min(alike.sum(), max(_CALL_PAIRS // (height * width), 1))])
        calls.append(_call(batch, kind, tiles[taken], first_keys[taken, None] + np.arange(width), last_keys[taken]))
    return calls


def _call(
    batch: DeviceBatch,
    kind: int,
    tiles: NDArray[np.int64],
    key_positions: NDArray[np.int64],
    last_keys: NDArray[np.int64],
) -> _Call:
    first_row, rows, position, sequence = tiles.T[:, :, None]
    blocks, table_starts = batch.host.blocks, batch.host.table_starts
    # Padding rereads the tile's last key: a mask would not stop the NaN that an unused slot may hold.
    read = np.minimum(key_positions, last_keys[:, None])
    slots = blocks[table_starts[kind, sequence] + read // BLOCK_SIZE] * BLOCK_SIZE + read % BLOCK_SIZE
    steps = np.arange(rows[0, 0])
    arrays = ((first_row + steps).ravel(), slots.ravel(), position + steps, key_positions[:, None, None])
    return _Call(*(upload(array, batch.tokens.device) for array in arrays))
