"""What the integer formats share: codes packed into words, with a scale and a zero point for each group."""

import math

import torch
from torch import Tensor

from tokenport_server.kernels.quantized import Quantized


def unpack(words: Tensor, bits: int) -> Tensor:
    """Split each row's words into their unsigned fields, the lowest first: [rows, fields] in uint8."""
    if bits not in (4, 8):
        raise ValueError(f"it has {bits}-bit weights, where tokenport reads 4 or 8")
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def from_zero_points(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Quantized:
    """The weights `(code - zero) * scale`, from unsigned codes [outputs, inputs].

    `scales` and `zeros` are [outputs, groups], and `groups` names each input's. Absent zeros are the middle code.
    """
    middle = 1 << bits - 1
    order = None
    if (groups.diff() < 0).any():  # act-order: sorting the columns brings each group together
        groups, order = groups.sort(stable=True)
        codes = codes[:, order]
    # A last group may be short. Then all are cut into equal runs.
    runs = groups[:: math.gcd(*groups.bincount().tolist())].long()
    offsets = None
    if zeros is not None and (zeros != middle).any():
        offsets = ((middle - zeros.float()) * scales).half()[:, runs]
    return Quantized((codes - middle).view(torch.int8), bits, scales[:, runs], offsets, order)


def even_groups(inputs: int, groups: int) -> Tensor:
    """Each input's group, where they come in order."""
    if inputs % groups:
        raise ValueError(f"{inputs} inputs do not make {groups} equal groups")
    return torch.arange(inputs) // (inputs // groups)
