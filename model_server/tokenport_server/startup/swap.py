"""New weights for a model that has started. A fused decoder has passed its check, so only its tensors are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from msgspec.structs import replace

from tokenport_server.decoder.contract import Capacity, PagedModel
from tokenport_server.decoder.reader import Reader, tensor_names
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError, is_out_of_memory, one_line
from tokenport_server.files.fingerprint import changed_error, identity, settings_paths, weight_paths
from tokenport_server.files.locating import is_gguf, read_settings
from tokenport_server.hardware import count_threads
from tokenport_server.options import EngineOptions
from tokenport_server.startup.loaded import Facts, Loaded, make_decoder
from tokenport_server.startup.probe import check_finite
from tokenport_server.startup.start import Started, start_runner
from tokenport_server.weights.quantized.table import choose_quantization
from tokenport_server.weights.saved import saved_source
from tokenport_server.weights.source import Source, has_head_twice, split_experts

if TYPE_CHECKING:
    from tokenport_server.fallback.lent import LentCheckpoint

# The endings of config keys that training or saving may change, and that do not shape what the weights compute.
_IDLE_KEYS = (
    *("_name_or_path", "_version", "architectures", "dtype", "use_cache", "_token_id", "dropout", "pdrop"),
    *("initializer_range", "output_router_logits", "_loss_coef"),
)
_NO_CACHE = Capacity(blocks=1, context_length=1, sequences=1, rows=1, states=2)


class Swapper:
    """For the engine's thread, while no request is open."""

    def __init__(
        self, options: EngineOptions, vocabulary: Vocabulary, config: Mapping[str, Any], lent: "LentCheckpoint | None"
    ) -> None:
        self._options, self._vocabulary, self._config, self._lent = options, vocabulary, config, lent
        self._threads = options.threads or count_threads()
        self._held = lent  # what the served weights came from, if not from `options.path`
        self._live: Loaded | None = None  # runs on the lent model's own tensors
        self._cache_lost = False

    def swap(self, old: Started, path: str, held: "LentCheckpoint | None") -> Started:
        """From a folder, or from a model in memory. Raises StartupError, after which comes `restore`."""
        options = replace(self._options, path=path) if path else self._options
        place, threads = path or "the model in memory", torch.get_num_threads()
        self._cache_lost = False
        try:
            files = _identities(path)
            config = held.config.to_dict() if held else read_settings(Path(path, "config.json"))
            check_same_config(self._config, config, place)
            torch.set_num_threads(self._threads)
            loaded = self._load(old, options, held, config)
            new = start_runner(options, lambda: self._vocabulary, held, loaded)
            new.adapters.take_over(old.adapters)
            if _identities(path) != files:
                raise changed_error(Path(path))
        except StartupError:
            raise
        except Exception as error:  # each kind of file fails in its own ways
            cause = "The old weights leave too little memory." if is_out_of_memory(error) else one_line(error)
            raise StartupError(f"The weights in {place} cannot be loaded. {cause}") from error
        finally:
            torch.set_num_threads(threads)
        self._options, self._held = options, held
        return new

    def restore(self, old: Started) -> Started:
        if not self._cache_lost:
            return old
        # A folder's prefixes are filed under the files' contents, which may no longer be these weights.
        options = replace(self._options, kv_cache_dir=None, kv_cache_dir_bytes=None)
        again = start_runner(options, lambda: self._vocabulary, self._held, old.loaded)
        again.adapters.take_over(old.adapters)
        return again

    def _load(
        self, old: Started, options: EngineOptions, held: "LentCheckpoint | None", config: Mapping[str, Any]
    ) -> Loaded:
        assert old.loaded
        facts, device, lent = old.loaded.facts, torch.device(old.info.device), self._lent
        if lent and not lent.copied:
            self._live = self._live or old.loaded
        if device.type != "cpu" and facts.runner != "per-sequence":  # there, the cache has taken all the room
            self._cache_lost = True
            cast(PagedModel, old.loaded.model).allocate(_NO_CACHE)
            torch.accelerator.empty_cache()
        if self._live and lent and held and held.outline is lent.outline:
            self._cache_lost = True
            return self._live
        if held and hasattr(held.outline, "peft_config") and facts.dtype != "float32":
            raise StartupError(
                f"A merge into {facts.dtype} would lose much of an adapter. Save it, and load it as a LoRA."
            )
        quantized = "quantization_config" in config or facts.quantization != (options.quantize or "")
        plain = not (quantized or is_gguf(options.path) or is_gguf(self._options.path))
        if facts.description and plain and (loaded := self._refill(facts, options, device, held)):
            return loaded
        return self._load_whole(facts, options, device, held)

    def _refill(
        self, facts: Facts, options: EngineOptions, device: torch.device, held: "LentCheckpoint | None"
    ) -> Loaded | None:
        """None if there are tensors to spare, which only transformers can judge."""
        assert facts.description
        dtype, quantization = getattr(torch, facts.dtype), choose_quantization(None, options.quantize, options.path)
        source: Source = held.source(device, dtype) if held else saved_source(Path(options.path), quantization)
        wanted, given = tensor_names(facts.description), set(split_experts(source))
        if absent := wanted - given:
            raise StartupError(f"The new weights lack {len(absent)} of the model's tensors, such as {min(absent)}.")
        if given - wanted and not (given - wanted == {"lm_head.weight"} and has_head_twice(source)):
            return None
        reader = Reader(source, device, dtype, quantization)
        model, set_adapter = make_decoder(facts.description, reader, self._threads, None, options.repeatable)
        check_finite(model, facts.vocab_size)
        return Loaded(model, set_adapter, facts)

    def _load_whole(
        self, facts: Facts, options: EngineOptions, device: torch.device, held: "LentCheckpoint | None"
    ) -> Loaded:
        from tokenport_server.startup.loading import Loader, open_checkpoint  # it brings transformers

        options = replace(options, dtype=facts.dtype, runner=facts.runner, random_weights=False)
        loaded = Loader(held or open_checkpoint(options), options, device, self._threads).load()
        for name in ("runner", "vocab_size", "parameters", "max_positions", "linear_shapes"):
            if getattr(loaded.facts, name) != getattr(facts, name):
                raise StartupError(f"The new weights are of another model: they differ in {name.replace('_', ' ')}.")
        return loaded


def check_same_config(served: Mapping[str, Any], new: Mapping[str, Any], place: str) -> None:
    """Only keys that both have count, since each release of transformers writes others."""
    old_values, new_values = _flattened(served), _flattened(new)
    for key in sorted(old_values.keys() & new_values.keys()):
        if old_values[key] != new_values[key] and not key.endswith(_IDLE_KEYS):
            raise StartupError(
                f"The weights in {place} are of another model: their {key} is {new_values[key]!r:.80}, "
                f"and the served model's is {old_values[key]!r:.80}."
            )


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's settings, with the rope's as the older and the newer configs both spell them."""
    config = {**config, **(config.get("text_config") or {})}
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    values = {**config, **rope, "rope_type": rope.get("rope_type") or rope.get("type") or "default"} if config else {}
    given = {key: value for key, value in values.items() if value is not None and not isinstance(value, dict)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}


def _identities(path: str) -> list[object]:
    return list(map(identity, [*settings_paths(Path(path)), *weight_paths(Path(path))])) if path else []
