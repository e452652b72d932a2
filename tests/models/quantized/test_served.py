"""Each kind of quantized checkpoint, from its folder to the OpenAI SDK."""

import json

import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.models.quantized.packing import save_awq, save_gptq
from tests.models.quantized.test_at_load import through_transformers
from tests.models.quantized.test_checkpoints import save_compressed
from tests.processes import Command
from tests.tiny_models import edit_config, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

PROMPT = list(range(40, 130))
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}


def in_place(save, **options):
    """These round the model's weights as they save them."""
    return lambda folder, model: (save(folder, model, **options), model)[1]


def save_nf4(folder, model):
    model.save_pretrained(plain := folder.with_name("plain"))
    rounded = through_transformers(plain, "nf4")
    rounded.save_pretrained(folder)
    return rounded


FORMATS = {
    "gptq": in_place(save_gptq, act_order=True),
    "awq": in_place(save_awq),
    "w4a16": in_place(save_compressed, num_bits=4, group_size=32),
    "nf4": save_nf4,
}


def save_byte_tokenizer(folder):
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root, references = tmp_path_factory.mktemp("formats"), {}
    for name, save in FORMATS.items():
        references[name] = save(root / name, tiny_model("qwen2"))
        save_byte_tokenizer(root / name)
        edit_config(root / name, max_position_embeddings=2048)  # a tool takes hundreds of bytes to describe
    (root / "models.toml").write_text("".join(f'[models.{name}]\nmodel = "./{name}"\n' for name in FORMATS))
    flags = ("--config", root / "models.toml", "--max-loaded", 1, "--port", 0, "--grpc-port", 0)
    with Command("serve", *flags) as command:
        url = command.expect(r"OpenAI API +(\S+)\n")[1]
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as sdk:
            yield sdk, references


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_scores_as_its_reference_and_calls_a_tool(served, name):
    sdk, references = served
    with torch.no_grad():
        logprobs = references[name](torch.tensor([PROMPT])).logits[0].float().log_softmax(-1)
    scored = sdk.completions.create(model=name, prompt=PROMPT, echo=True, logprobs=0, max_tokens=0)
    gaps = torch.tensor(scored.choices[0].logprobs.token_logprobs[1:]) - logprobs[range(len(PROMPT) - 1), PROMPT[1:]]
    assert gaps.abs().mean() < 0.03

    answer = sdk.chat.completions.create(
        model=name,
        messages=[{"role": "user", "content": "Lights."}],
        tools=[{"type": "function", "function": {"name": "switch", "parameters": SWITCH}}],
        tool_choice={"type": "function", "function": {"name": "switch"}},
        seed=1,
    )
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments) in ({"on": True}, {"on": False})
