"""The three ways to run a model. The fastest that gives the model's own logits is taken."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import get_args

import torch

from tokenport_server.decoder.contract import PagedModel
from tokenport_server.decoder.extract import can_fuse, first_layer_only, take_weights
from tokenport_server.decoder.saved import Form
from tokenport_server.decoder.weights import DecoderWeights
from tokenport_server.errors import StartupError, one_line
from tokenport_server.fallback.attention_swap import PagedAdapter, can_page
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.own_cache import Continuation, OwnCacheModel
from tokenport_server.hardware import choose_dtype, is_out_of_memory
from tokenport_server.kernels.select import select_kernels
from tokenport_server.options import EngineOptions, Way
from tokenport_server.startup.probe import Probe
from tokenport_server.startup.verified import Verified

_log = logging.getLogger(__name__)


def load_verified(checkpoint: Checkpoint, options: EngineOptions, device: torch.device, threads: int) -> Verified:
    def dtype(*, fused: bool) -> torch.dtype:
        # transformers rounds every product to 16 bits, and an adapter's small term is lost when it is added to that.
        saved = torch.float32 if options.adapter and not fused and device.type == "cpu" else checkpoint.dtype
        return choose_dtype(options.dtype, device, saved, checkpoint.parameters, fused=fused)

    attempts: dict[Way, Callable[[], Verified]] = {}
    # Only transformers' own forward pass uses its attention, and follows weights from one device to the next.
    first = "per-sequence" if options.attn_implementation or options.device_map else options.runner
    first = max(first or "fused", checkpoint.fastest_way, key=get_args(Way).index)
    quantization = checkpoint.quantization
    if first == "fused" and can_fuse(checkpoint.config) and (not quantization or quantization.fuses(device)):
        attempts["fused"] = lambda: _fused(checkpoint, device, dtype(fused=True), threads)
    if first != "per-sequence" and can_page(checkpoint.outline):
        attempts["paged"] = lambda: _paged(checkpoint, device, dtype(fused=False))

    for way, attempt in attempts.items():
        try:
            return attempt()
        except StartupError:
            raise
        except Exception as error:  # a kernel that does not compile here may raise anything
            _log.warning(f"This model cannot run on the {way} path, so it takes a slower one: {one_line(error)}")
        gc.collect()  # the next way loads the weights anew
    return _per_sequence(checkpoint, device, dtype(fused=False))


def _fused(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, threads: int) -> Verified:
    source = checkpoint.load(device, dtype)
    # The reference widens every quantized weight that it reads, which is too dear for all of them.
    with first_layer_only(source) if checkpoint.quantization else nullcontext():
        probe = Probe(source, checkpoint.max_positions, in_float32=device.type == "cpu")
        if checkpoint.quantization:
            probe.check_paged(make_decoder(take_weights(source), device, threads))
    weights = take_weights(source)
    decoder, form = make_decoder(weights, device, threads), Form.of(weights)
    del source, weights
    if not checkpoint.quantization:
        probe.check_paged(decoder)
    return Verified("fused", decoder, dtype, probe.vocab_size, form)


def make_decoder(
    weights: DecoderWeights, device: torch.device, threads: int, reduce: Callable[[torch.Tensor], None] | None = None
) -> PagedModel:
    # Imported late: each brings a compiler that the other has no use for.
    if device.type == "cpu":
        from tokenport_server.decoder.cpu import CpuDecoder

        return CpuDecoder(weights, threads, reduce)
    from tokenport_server.decoder.device import DeviceDecoder
    from tokenport_server.runners.graphs import with_graphs

    decoder = DeviceDecoder(weights, select_kernels(device), reduce)
    return with_graphs(decoder) if device.type == "cuda" else decoder


def _paged(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Verified:
    source = checkpoint.load(device, dtype)
    probe = Probe(source, checkpoint.max_positions)
    adapter = PagedAdapter(source, select_kernels(device))
    probe.check_paged(adapter)
    return Verified("paged", adapter, dtype, probe.vocab_size)


def _per_sequence(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Verified:
    source = checkpoint.load(device, dtype)
    try:
        probe = Probe(source, checkpoint.max_positions)
    except (AttributeError, RuntimeError) as error:
        if not checkpoint.quantization or is_out_of_memory(error):
            raise
        raise StartupError(
            f"This {checkpoint.config.model_type} model does not run as {checkpoint.quantization.name}: "
            f"{one_line(error)} A model that reads its layers' weights directly cannot be quantized. "
            "Serve it unquantized, or as a GGUF file with --engine llama.cpp."
        ) from error
    for continuation in Continuation:
        try:
            probe.check(OwnCacheModel(source, continuation).run_spans)
        except Exception as error:
            if continuation is Continuation.REREAD or is_out_of_memory(error):
                raise
            continue
        if continuation is not Continuation.CHUNKS:
            _log.warning(f"Long prompts will be slow: this model {continuation.value}.")
        break
    return Verified("per-sequence", OwnCacheModel(source, continuation), dtype, probe.vocab_size)
