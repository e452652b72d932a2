"""From an engine's options to a loaded model, on the fastest of the three runners that gives the model's own logits."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.table import FAMILIES
from tokenport_server.decoder.reader import Reader
from tokenport_server.errors import StartupError, is_out_of_memory, one_line
from tokenport_server.fallback.attention_swap import PagedAdapter, can_page
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.gguf_checkpoint import GgufCheckpoint
from tokenport_server.fallback.own_cache import Continuation, OwnCacheModel
from tokenport_server.fallback.peft_checkpoint import PeftCheckpoint
from tokenport_server.files.locating import is_gguf
from tokenport_server.hardware import choose_dtype, dtype_name
from tokenport_server.heap import release_memory
from tokenport_server.kernels.select import select_kernels
from tokenport_server.options import EngineOptions, RunnerName
from tokenport_server.runners.adapters import SetAdapter
from tokenport_server.startup.capacity import choose_context
from tokenport_server.startup.loaded import Facts, Loaded, make_decoder
from tokenport_server.startup.parallel import start_ranks
from tokenport_server.startup.plan import plan_decoder, reference_probe
from tokenport_server.startup.probe import Probe, check_finite
from tokenport_server.startup.progress import with_progress
from tokenport_server.weights.lora import linear_shapes, read_lora

_log = logging.getLogger(__name__)


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    """Unless that is a PeftCheckpoint, `options.adapter` is left for the caller to put in a slot."""
    logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)  # it warns at every int8 product
    base = (GgufCheckpoint if is_gguf(options.path) else Checkpoint)(
        options.path,
        trust_remote_code=options.trust_remote_code,
        random_weights=options.random_weights,
        quantize=options.quantize,
        attn_implementation=options.attn_implementation,
        device_map=options.device_map,
    )
    if not options.adapter:
        return base
    with suppress(StartupError):  # a plain LoRA runs beside the weights, on the base's own fastest runner
        read_lora(Path(options.adapter), linear_shapes(base.outline))
        return base
    return PeftCheckpoint(base, Path(options.adapter), options)


class Loader:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, device: torch.device, threads: int) -> None:
        self._checkpoint, self._options, self._device, self._threads = checkpoint, options, device, threads
        self._context = choose_context(options.context_length, checkpoint.max_positions)

    def load(self) -> Loaded:
        checkpoint, obstacle = self._checkpoint, self._obstacle()
        if self._options.tensor_parallel > 1:  # a model that needs several devices would not fit a slower runner
            if obstacle:
                raise StartupError(
                    f"--tensor-parallel shards the fused decoder, which does not run with {obstacle}. "
                    "Give --device-map auto instead."
                )
            return self._fused()
        attempts: dict[RunnerName, Callable[[], Loaded]] = {} if obstacle else {"fused": self._fused}
        if self._first_runner() != "per-sequence" and can_page(checkpoint.outline):
            attempts["paged"] = self._paged
        for runner, attempt in attempts.items():
            try:
                return attempt()
            except StartupError:
                raise
            except Exception as error:  # a kernel that does not compile here may raise anything
                if is_out_of_memory(error):  # a slower runner takes no less
                    raise
                _log.warning(
                    f"This model cannot run on the {runner} runner, so it takes a slower one: {one_line(error)}"
                )
            gc.collect()  # the next runner loads the weights anew
        return self._per_sequence()

    def _first_runner(self) -> RunnerName:
        options = self._options
        # Only transformers' own forward pass uses its attention, and follows weights from one device to the next.
        asked = "per-sequence" if options.attn_implementation or options.device_map else options.runner
        return max(asked or "fused", self._checkpoint.fastest_runner, key=get_args(RunnerName).index)

    def _obstacle(self) -> str:
        """What keeps the fused decoder from being tried, if anything."""
        checkpoint, quantization = self._checkpoint, self._checkpoint.quantization
        if checkpoint.config.get_text_config().model_type not in FAMILIES:
            return f"this {checkpoint.config.model_type} model"
        if quantization and not quantization.fuses(self._device):
            return f"{quantization.name} weights on {self._device.type}"
        if checkpoint.fastest_runner != "fused":
            return "an adapter that cannot be merged"
        return "the --runner, --attn-implementation or --device-map given" if self._first_runner() != "fused" else ""

    def _dtype(self, *, fused: bool) -> torch.dtype:
        checkpoint, options, device = self._checkpoint, self._options, self._device
        asked = checkpoint.served_dtype if isinstance(checkpoint, PeftCheckpoint) else options.dtype
        # transformers rounds every product to 16 bits, and an adapter's small term is lost when it is added to that.
        saved = torch.float32 if options.adapter and not fused and device.type == "cpu" else checkpoint.dtype
        return choose_dtype(asked, device, saved, checkpoint.parameters, fused=fused)

    def _fused(self) -> Loaded:
        checkpoint, device, dtype = self._checkpoint, self._device, self._dtype(fused=True)
        sharded, repeatable = self._options.tensor_parallel > 1, self._options.repeatable
        if device.type == "cpu" or not sharded:
            checkpoint.check_room(device, dtype, fused=True)
        plan = plan_decoder(checkpoint, self._context, device, dtype)
        if sharded:
            model = start_ranks(plan, checkpoint, self._options, device, dtype, self._threads)
            reference_probe(plan, checkpoint.max_positions, device, dtype).check_paged(model)
            model.end_trial()
            check_finite(model, plan.whole.vocab)
            return self._loaded("fused", model, model.set_adapter, dtype, plan.whole.vocab)
        _log.info("Checking the model, and compiling any kernel that is new here.")
        trial = make_decoder(plan.trial, Reader(plan.source, device, dtype), self._threads, None, repeatable)[0]
        reference_probe(plan, checkpoint.max_positions, device, dtype).check_paged(trial)
        del trial
        release_memory()
        reader = Reader(with_progress(plan.source), device, dtype, checkpoint.quantization)
        decoder, set_adapter = make_decoder(plan.whole, reader, self._threads, None, repeatable)
        check_finite(decoder, plan.whole.vocab)
        loaded = self._loaded("fused", decoder, set_adapter, dtype, plan.whole.vocab, plan.whole)
        short_of_memory = not self._options.dtype and dtype != checkpoint.dtype
        program = None if short_of_memory else getattr(decoder, "program", None)  # which only the CPU's form has
        return replace(loaded, packed=program and (program, reader.orders))

    def _paged(self) -> Loaded:
        dtype = self._dtype(fused=False)
        source = self._checkpoint.load(self._device, dtype)
        probe = Probe(source, self._checkpoint.max_positions)
        model = PagedAdapter(source, select_kernels(self._device))
        probe.check_paged(model)
        return self._loaded("paged", model, model.adapters.set_adapter, dtype, probe.vocab_size)

    def _per_sequence(self) -> Loaded:
        checkpoint, dtype = self._checkpoint, self._dtype(fused=False)
        source = checkpoint.load(self._device, dtype)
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
                probe.check_own_cache(OwnCacheModel(source, continuation))
            except Exception as error:
                if continuation is Continuation.REREAD or is_out_of_memory(error):
                    raise
                continue
            if continuation is not Continuation.CHUNKS:
                _log.warning(f"Long prompts will be slow: this model {continuation.value}.")
            break
        model = OwnCacheModel(source, continuation)
        return self._loaded("per-sequence", model, model.adapters.set_adapter, dtype, probe.vocab_size)

    def _loaded(
        self,
        runner: RunnerName,
        model: Any,
        set_adapter: SetAdapter,
        dtype: torch.dtype,
        vocab_size: int,
        description: Decoder | None = None,
    ) -> Loaded:
        checkpoint = self._checkpoint
        facts = Facts(
            runner=runner,
            dtype=dtype_name(dtype),
            vocab_size=vocab_size,
            parameters=checkpoint.parameters,
            weight_bits=checkpoint.quantization.bits if checkpoint.quantization else 8 * dtype.itemsize,
            max_positions=checkpoint.max_positions,
            linear_shapes=dict(linear_shapes(checkpoint.outline)),
            quantization=checkpoint.quantization.name if checkpoint.quantization else "",
            adapter_applied=isinstance(checkpoint, PeftCheckpoint),
            description=description,
            shaped_by_context="long_factor" in str(checkpoint.config),
        )
        return Loaded(model, set_adapter, facts)
