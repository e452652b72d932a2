"""Checkpoints in each format's published layout. Each function leaves the model with the weights that it saved."""

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tests.runners.driving import own_logprobs, random_tokens, served_logprobs
from tests.tiny_models import edit_config

TEXTS = [random_tokens(90), random_tokens(52, seed=1)]


def gap(started, model):
    return (served_logprobs(started, TEXTS) - own_logprobs(model, TEXTS)).abs().mean()


def save(folder, model, settings, pack):
    """`pack(name, weight)` rounds a layer's weight in place and gives its tensors, or None to leave it."""
    tensors = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and name != "lm_head":
            packed = pack(name, layer.weight.T if isinstance(layer, Conv1D) else layer.weight)
            if packed:
                del tensors[f"{name}.weight"]
                tensors |= {f"{name}.{key}": tensor for key, tensor in packed.items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    model.config.save_pretrained(folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=settings)


def round_groups(weight, bits, groups, symmetric=False):
    """Codes [inputs, outputs], and scales and zero points [groups, outputs]."""
    top = 2**bits - 1
    parts = [weight[:, groups == group] for group in groups.unique()]
    scales = torch.stack([2 * part.abs().amax(1) / top for part in parts]).half()
    generator = torch.Generator().manual_seed(0)
    zeros = torch.full(scales.shape, top // 2 + 1)
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape, generator=generator)
        zeros[0, :2] = torch.tensor([0, top])  # where "less one" wraps round, and where it does not
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, top).long()
    weight.copy_(((codes - zeros[groups]) * scales[groups].float()).T)
    return codes, scales, zeros


def words(fields, bits, order=None):
    """Pack each row's fields into int32, the first lowest. A negative field borrows from the next."""
    by_word = fields.numpy().reshape(len(fields), -1, 32 // bits)
    by_word = by_word if order is None else by_word[..., order]
    return torch.from_numpy((by_word << np.arange(0, 32, bits)).sum(2).astype(np.int32))


def gptq_tensors(weight, bits, group, act_order=False, symmetric=False, zeros_as="v1", seed=0):
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    if act_order:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    codes, scales, zeros = round_groups(weight, bits, groups, symmetric)
    zeros = {"v1": (zeros - 1) % 2**bits, "gptqmodel": zeros - 1, "v2": zeros}[zeros_as]
    return {"qweight": words(codes.T, bits).T, "qzeros": words(zeros, bits), "scales": scales, "g_idx": groups.int()}


def save_gptq(folder, model, bits=4, group=32, zeros_as="v1", layers=lambda name: {}, **options):
    """`layers` gives what is different about a layer, or None to leave it unquantized."""
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group}
    settings["checkpoint_format"] = "gptq_v2" if zeros_as == "v2" else "gptq"
    if zeros_as == "gptqmodel":
        settings["meta"] = {"quantizer": ["gptqmodel:5.0.0"]}

    def pack(name, weight):
        own = layers(name)
        usual = {"bits": bits, "group": group, "zeros_as": zeros_as, **options}
        return None if own is None else gptq_tensors(weight, **usual | own)

    save(folder, model, settings, pack)


def awq_tensors(weight, group=32):
    codes, scales, zeros = round_groups(weight, 4, torch.arange(weight.shape[1]) // group)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}


def save_awq(folder, model):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    save(folder, model, settings, lambda _, weight: awq_tensors(weight))
