"""A tiny checkpoint of each family that takes images, with transformers' own processor for it."""

import asyncio
import importlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.pixtral import image_processing_pil_pixtral

from tests.decoder.cases import CASES
from tests.images.pictures import saved
from tests.rpc.test_backend_contract import ScriptedBackend
from tests.text.samples import with_tokens
from tests.tiny_models import SIZES, shake
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.catalog.load_model import ModelOptions, load_model
from tokenport_server.limits import RequestLimits
from tokenport_server.options import EngineOptions
from tokenport_server.rpc.images import ImageReader, image_parts
from tokenport_server.rpc.requests import read_generate

_IMAGE, _OPEN, _CLOSE = 258, 259, 260  # after the bytes, <s> and </s>
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


@dataclass(frozen=True)
class Family:
    text: tuple[str, dict]  # its `model_type`, and its fields
    config: dict
    tokens: list[str]  # the image's first
    placeholder: str
    processors: tuple[str, str, str]  # transformers' folder, the processor, and the image processor
    image_settings: dict
    settings: dict


def _case(name, **fields):
    return CASES[name][0], CASES[name][1] | fields


def _idefics(folder, name):
    return Family(
        _case("llama", tie_word_embeddings=False),
        {"vision_config": _TOWER | {"image_size": 32}, "scale_factor": 2, "image_token_id": _IMAGE},
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>", *_TILES],
        "<image>",
        (folder, f"{name}Processor", f"{name}ImageProcessorPil"),
        {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 32}},
        {"image_seq_len": 4},
    )


def _qwen(text, **tower):
    tower |= {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 8}
    ids = {"image_token_id": _IMAGE, "vision_start_token_id": _OPEN, "vision_end_token_id": _CLOSE}
    return Family(
        text,
        {"vision_config": tower | {"out_hidden_size": 64, "num_position_embeddings": 16}, **ids, "video_token_id": 261},
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        ("qwen3_vl", "Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
        {"size": {"shortest_edge": 1024, "longest_edge": 12_000}, "patch_size": 8, "merge_size": 2},
        {},
    )


def _three_ropes(*shares, **more):
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(shares), **more}


_HYBRID = {"head_dim": 32, "rope_parameters": _three_ropes(3, 3, 2, partial_rotary_factor=0.5)}
_GEMMA4_TOWER = {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256, "standardize": True}
FAMILIES = {
    "idefics3": _idefics("idefics3", "Idefics3"),
    "smolvlm": _idefics("smolvlm", "SmolVLM"),
    "gemma3": Family(
        _case("gemma3_text", final_logit_softcapping=None),
        {"vision_config": _TOWER | {"image_size": 48, "vision_use_head": False}, "mm_tokens_per_image": 36}
        | {"image_token_index": _IMAGE, "boi_token_index": _OPEN, "eoi_token_index": _CLOSE},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        ("gemma3", "Gemma3Processor", "Gemma3ImageProcessorPil"),
        {"size": {"height": 48, "width": 48}},
        {"image_seq_length": 36},
    ),
    "gemma4": Family(
        _case("gemma4_text", use_bidirectional_attention="vision"),
        {"vision_config": _TOWER | _GEMMA4_TOWER | {"pooling_kernel_size": 2}}
        | {"image_token_id": _IMAGE, "boi_token_id": _OPEN, "eoi_token_id": _CLOSE},
        ["<|image|>", "<|image>", "<image|>", "<|video|>"],
        "<|image|>",
        ("gemma4", "Gemma4Processor", "Gemma4ImageProcessorPil"),
        {"patch_size": 8, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        {},
    ),
    "mistral3": Family(
        _case("ministral3"),
        {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 112}}
        | {"image_token_index": _IMAGE, "spatial_merge_size": 2},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        ("pixtral", "PixtralProcessor", "PixtralImageProcessorPil"),
        {"size": {"longest_edge": 112}, "patch_size": 8},
        {"patch_size": 8, "spatial_merge_size": 2},
    ),
    "qwen3_vl": _qwen(
        ("qwen3_vl_text", {"head_dim": 32, "rope_parameters": _three_ropes(8, 4, 4)}), deepstack_visual_indexes=[0, 1]
    ),
    "qwen3_5": _qwen(_case("qwen3_5_text", **_HYBRID)),
    "qwen3_5_moe": _qwen(_case("qwen3_5_moe_text", **_HYBRID)),
}


def template(placeholder):
    """Like most, it shows images only in a user's turn."""
    return (
        "<s>{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text | trim }}{% elif m.role == 'user' %}"
        + placeholder
        + "{% endif %}{% endfor %}{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: Any
    processor: Any

    def inputs(self, *turns):
        """What transformers makes of a chat. Each turn is a role, and then its texts and pictures."""
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts],
            }
            for role, *parts in turns
        ]
        text = self.processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        images = [part for _, *parts in turns for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False)

    def served(self):
        """Its text layer, with no engine behind it."""
        options = ModelOptions(name="m", engine=EngineOptions(path=str(self.folder)))
        return asyncio.run(load_model(options, FusedBackend))


class FusedBackend(ScriptedBackend):
    async def ready(self, vocabulary):
        return replace(await super().ready(vocabulary), runner="fused", context_length=512, vocab_size=320)


def save_checkpoint(folder, name):
    family, (kind, fields) = FAMILIES[name], FAMILIES[name].text
    text = AutoConfig.for_model(kind, **SIZES | fields)
    tied = getattr(text, "tie_word_embeddings", False)
    config = AutoConfig.for_model(name, text_config=text.to_dict(), tie_word_embeddings=tied, **family.config)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        shake(model)
    model.eval().requires_grad_(False).save_pretrained(folder)

    tokenizer = with_tokens(family.tokens, []).pretrained
    tokenizer.chat_template, tokenizer.pad_token = template(family.placeholder), "</s>"
    tokenizer.save_pretrained(folder)
    module, processor, image_processor = family.processors
    if name.startswith("gemma"):
        names = dict(zip(("image_token", "boi_token", "eoi_token"), family.tokens, strict=False))
        tokenizer = type(tokenizer).from_pretrained(folder, **names, boa_token="<s>", eoa_token="</s>")
    image_processor = getattr(transformers, image_processor)(**family.image_settings)
    image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(family.settings))
    return Checkpoint(folder, model, _processor(module, processor, tokenizer, image_processor, family.settings))


def _processor(module, name, tokenizer, image_processor, settings):
    """Without its parts for video and audio, which need torchvision and num2words."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers.models.pixtral.image_processing_pixtral", image_processing_pil_pixtral)
        code = importlib.import_module(f"transformers.models.{module}.processing_{module}")
    code.num2words = str
    kind = getattr(code, name)
    lenient = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer, "image_processor": image_processor}
    return lenient(**parts, **settings)


def chat(*turns):
    def part(given):
        return {"text": given} if isinstance(given, str) else {"image": {"data": saved(given)}}

    return pb.Chat(messages=[{"role": f"ROLE_{role.upper()}", "content": map(part, parts)} for role, *parts in turns])


def token_request(model, *turns, tenant=b"", **fields):
    """What the engine is asked for, by way of the model server's own layers."""
    request = pb.GenerateRequest(chat=chat(*turns), **fields)
    images = asyncio.run(ImageReader(RequestLimits()).read(image_parts(request), model, tenant))
    return model.prepare(read_generate(request, tenant, images)).tokens
