"""What Python tells the decoder's kernels.

A STEP holds addresses. All other records lie in the arena with the weights, and hold none: an array is its offset in
the arena, and a buffer, a cache or a kernel is its number in one of the step's tables. An absent array or buffer is 0.
"""

from typing import Any

import numpy as np


def _record(integers: str, floats: str = "", **others: "np.dtype[np.void]") -> "np.dtype[np.void]":
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float32) for name in floats.split()]
    return np.dtype([*fields, *others.items()], align=True)


STEP = _record(
    # The arena, and the tables. A buffer's entry is its address and the floats from one of its rows to the next.
    "arena kernels buffers caches cache_format blocks window_blocks"
    # Room that operations use in turn. Each thread has `scratch_bytes` of its own.
    " scratch scratch_bytes levels narrow parts picks bands"
    # By adapter slot and product, a low-rank term: its rank, its format and its two factors' addresses.
    " low_ranks products"
    # As in PackedBatch. `sequences` gives each row's sequence, and `longest` is the greatest length.
    " rows positions sequences row_starts longest logit_rows"
    # The rope's three positions lie `rope_stride` apart, or 0 if they are one. `last_seen` is as in ImageRows.
    " rope_positions rope_stride last_seen"
    # [feature_layers, image_rows, hidden], and each row's place among those `image_rows`, or -1.
    " features feature_layers image_rows image_places"
    # All block tables; then the slots and the tables' starts, for layers without a window and for those with one.
    " tables slots table_starts window_slots window_table_starts"
    # Recurrent states: the slots, of `slot_floats` each, and which of them PackedBatch has the step read and write.
    " states slot_floats state_reads state_writes sequence_count"
    # Each run is (first row, end row, slot): rows that share an adapter.
    " runs run_count"
)

# One entry of a program. If `by_row` is not 0, so many entries from this one share a phase whose items are rows.
# With `logit_rows_only`, the step's rows are those whose logits are wanted.
INSTRUCTION = _record("kernel record by_row logit_rows_only")

# Packed weights, as `count` strips of `strip_bytes`, and the two kernels of their layout. A row of inputs takes
# `row_bytes` as the layout's levels. Level i is of input `order[i]`, or zero if that is negative.
MATRIX = _record("strips count strip_bytes inputs row_bytes round_row multiply bias order order_size")

NORM = _record("weight width", "epsilon")  # a width of 0 is no norm
ACTIVATION = _record("", "slope cubic up_offset limit")

# target[:, column:] = source @ matrix, in bands of up to `band` rows. With `top_k`, there is a matrix for each of the
# `experts`, and the rows are their picks, which `gathers` takes from the step's rows. A `gated` matrix has 16 gates and
# their 16 up projections in each strip. With `ups`, all outputs are gates, for that buffer from `up_column`.
PRODUCT = _record(
    "source target column matrices band number experts top_k gathers gated ups up_column",
    "scale softcap",
    activation=ACTIVATION,
)

# target = (base + scale * norm(source)) * total_scale, for each of a row's pieces.
ADD_NORM = _record("target base source pieces width", "scale total_scale", norm=NORM)

# target = norm(x - mean(x)) + bias, where x is source + base. The source is overwritten.
LAYER_NORM = _record("target base source bias", norm=NORM)

GELU = _record("buffer width")

# The rows of images gain their features number `layer`, if they have so many.
ADD_FEATURES = _record("target layer width logit_rows_only")

KEEP = _record("buffer width")

# target = the cosines, then the sines, of the row's position times `turns` frequencies, and all times `scale`.
ANGLES = _record("target frequencies axes turns", "scale")

# A cache is [kv_heads, blocks, a block's bytes], and `queries` is [kv_heads, rows, group, head_dim].
# Where norms span heads, `squares` has each row's mean square for its queries, then for its keys.
ATTENTION = _record(
    "source queries target kv_heads group head_dim padded_dim cache borrows window both_ways angles turns squares sinks"
    " growth_period",
    "scale clip softcap query_growth",
    query_norm=NORM,
    key_norm=NORM,
    value_norm=NORM,
)

# target *= sigmoid(gates), where a row may have a `single` gate.
GATE = _record("target gates width single")

# `weights` is [width, padded], and a slot has [width - 1, padded] earlier inputs from its float number `state`.
# If `gated`, the source is a short convolution's b, c and x. Else SiLU follows.
CONVOLUTION = _record("source target channels padded width weights bias state gated")

# The source has `keys` floats of queries, as many of keys, and the values. `gates` has z after as many floats as those.
# From its float number `state`, a slot has [heads, tiles, key_dim, TILE], where a head's tiles make `padded_dim`.
DELTA_RULE = _record(
    "source gates ba outputs target heads group keys key_dim value_dim padded_dim rates step_bias state", norm=NORM
)

# A row of `choices` has its `top_k` weights, then its experts, then the places of its picks among all picks.
ROUTER = _record(
    "scores choices experts top_k band sigmoid choice_bias groups top_groups normalize expert_scales", "scale"
)

# target = base + the weighted sum of the row's picks in `source`.
COMBINE = _record("target base source choices top_k width")


def filled(record_type: "np.dtype[np.void]", **fields: Any) -> np.void:
    record: np.void = np.zeros(1, record_type)[0]
    for name, value in fields.items():
        record[name] = value
    return record
