"""Tiny random checkpoints, saved by sentence-transformers, answer here as they do there. No process is started."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.backends.contract import EncodingBackend
from tokenport_server.backends.streams import Streams
from tokenport_server.backends.wire import Add, Stepped
from tokenport_server.catalog.load_model import load_model
from tokenport_server.errors import RequestError, StartupError
from tokenport_server.files.locating import needed_files
from tokenport_server.files.recipe import read_recipe
from tokenport_server.options import EngineOptions, ModelOptions
from tokenport_server.rpc.encoding import embed, rerank
from tokenport_server.startup.embedder import start_encoder

WIDTH = 16
TEXTS = ["Tide", "A low Tide ", "at NOON", " Harbour", "The harbour opens at dawn, and it closes when the tide is out."]


class InlineBackend(EncodingBackend):
    """The engine in this process. It steps once all callers that can run have had their turn."""

    def __init__(self, options):
        self._options = options
        self._streams = Streams(self._send)
        self.steps = 0

    async def start(self):
        self._engine, self._info = start_encoder(self._options, read_recipe(Path(self._options.path)))

    async def ready(self, vocabulary):
        return self._info

    def encode(self, request):
        return self._streams.open(request)

    def _send(self, command):
        if isinstance(command, Add):
            self._engine.add(command.request_id, command.request)
            asyncio.get_running_loop().call_soon(self._step)
        else:
            self._engine.cancel(command.request_id)

    def _step(self):
        if self._engine.busy:
            self.steps += 1
            self._streams.deliver(Stepped(self._engine.step()))
            asyncio.get_running_loop().call_soon(self._step)


def load(folder, **engine):
    options = ModelOptions(name="tiny", engine=EngineOptions(path=str(folder), device="cpu", **engine))
    return asyncio.run(load_model(options, InlineBackend))


def vectors(model, texts=TEXTS, **fields):
    response = asyncio.run(embed(model, pb.EmbedRequest(inputs=texts, truncate=True, **fields), tenant=b""))
    return np.array([embedding.values for embedding in response.embeddings])


def save_base(folder, kind="bert", loader=transformers.AutoModel, side="right", **fields):
    """A model with a token for each character."""
    names = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind != "qwen3":
        core.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
        )
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if kind == "bert" else [])]
    transformers.TokenizersBackend(
        tokenizer_object=core, bos_token="<s>", pad_token="<pad>", eos_token="</s>", model_input_names=inputs
    ).save_pretrained(folder)
    edit(folder / "tokenizer_config.json", model_max_length=32, padding_side=side, truncation_side=side)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 24, "vocab_size": len(names), "max_position_embeddings": 64, "pad_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes | fields)
    loader.from_config(config).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, after, kind="bert", side="right", **settings):
    base = modules.Transformer(save_base(folder / "base", kind, side=side))
    SentenceTransformer(modules=[base, *after], device="cpu", **settings).save(str(folder), create_model_card=False)


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))


def assert_embeds_as_there(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(load(folder)), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "side"), [("bert", "right"), ("qwen3", "left"), ("roberta", "right"), ("t5", "right")]
)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_a_default_prompt(tmp_path, kind, side, include_prompt):
    pooling = modules.Pooling(WIDTH, modules.Pooling.POOLING_MODES[::-1], include_prompt=include_prompt)
    save_embedder(tmp_path, [pooling], kind, side, prompts={"query": "Find: "}, default_prompt_name="query")
    assert_embeds_as_there(tmp_path)


def test_layers_follow_pooling_and_count_in_the_fingerprint(tmp_path):
    layers = [modules.Dense(WIDTH, 12), modules.Dropout(), modules.LayerNorm(12)]
    layers += [modules.Dense(12, 8, bias=False, activation_function=torch.nn.GELU(), use_residual=True)]
    save_embedder(tmp_path, [modules.Pooling(WIDTH), *layers, modules.Normalize()], truncate_dim=6)
    assert_embeds_as_there(tmp_path)
    before = load(tmp_path).fingerprint
    (tmp_path / "2_Dense/model.safetensors").unlink()
    modules.Dense(WIDTH, 12).save(str(tmp_path / "2_Dense"), safe_serialization=False)
    assert_embeds_as_there(tmp_path)
    assert load(tmp_path).fingerprint != before


def test_a_copy_over_the_files_changes_no_vector(tmp_path):
    save_embedder(tmp_path, [modules.Pooling(WIDTH), modules.Dense(WIDTH, 12)])
    model = load(tmp_path)
    before = vectors(model)
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(vectors(model), before)


def test_older_settings_are_read(tmp_path):
    save_embedder(tmp_path, [modules.Pooling(WIDTH)])
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 12, "do_lower_case": true}')
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    assert_embeds_as_there(tmp_path)
    plain = vectors(load(tmp_path))
    for file in [*tmp_path.glob("[ms]*[sg].json"), tmp_path / "config.json", tmp_path / "1_Pooling/config.json"]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(vectors(load(tmp_path)), plain)


def test_a_decoder_that_was_saved_with_a_chat_template_reads_through_it(tmp_path):
    base = save_base(tmp_path / "base", "qwen3")
    template = "{% for turn in messages %}<s>{{ turn.role }} {{ turn.content }}</s>.{% endfor %}"
    Path(base, "chat_template.jinja").write_text(template)
    parts = [modules.Transformer(base), modules.Pooling(WIDTH, "lasttoken")]
    model = SentenceTransformer(modules=parts, device="cpu", prompts={"query": "Go"}, default_prompt_name="query")
    model.save(str(tmp_path), create_model_card=False)
    assert_embeds_as_there(tmp_path)
    assert load(tmp_path).tokenize("</s>").count(2) == 2  # those of the template


def test_a_bare_encoder_is_pooled_by_its_mean_and_not_normalized(tmp_path):
    save_base(tmp_path, loader=transformers.AutoModelForMaskedLM)
    assert_embeds_as_there(tmp_path)
    model = load(tmp_path)
    np.testing.assert_array_equal(vectors(model, dimensions=5), vectors(model)[:, :5])


@pytest.mark.parametrize("kind", ["bert", "roberta", "qwen3"])
def test_scores_and_cuts_are_those_of_a_cross_encoder(tmp_path, kind):
    save_base(tmp_path, kind, transformers.AutoModelForSequenceClassification, num_labels=1)
    reference = CrossEncoder(str(tmp_path), device="cpu")
    if kind == "roberta":
        reference = CrossEncoder(str(tmp_path), device="cpu", activation_fn=torch.nn.Tanh())
        reference.save(str(tmp_path))
    model = load(tmp_path)
    documents = [TEXTS[-1][:size] for size in (1, 5, 14, 15, 16, 20, 21, 60)]
    for query in ("Tide?", "Is the tide low now?", TEXTS[-1][::-1]):
        response = asyncio.run(
            rerank(model, pb.RerankRequest(query=query, documents=documents, truncate=True), tenant=b"")
        )
        scores = [result.score for result in sorted(response.results, key=lambda result: result.index)]
        np.testing.assert_allclose(scores, reference.predict([(query, text) for text in documents]), atol=2e-4)


def test_callers_share_steps_and_one_that_leaves_costs_no_more(tmp_path):
    model = load(save_base(tmp_path))
    texts = [f"text {number}" for number in range(32)]

    async def together():
        return await asyncio.gather(*(model.encode(model.read_texts([text], False)) for text in texts))

    async def leave():
        call = asyncio.create_task(model.encode(model.read_texts(texts * 100, False)))
        await asyncio.sleep(0)
        call.cancel()
        for _ in range(100):
            await asyncio.sleep(0)

    shared = np.concatenate(asyncio.run(together()))
    assert model.backend.steps == 1
    asyncio.run(leave())
    assert 1 < model.backend.steps < 6  # of about 30
    np.testing.assert_allclose(shared, [vectors(model, [text])[0] for text in texts], atol=1e-5)


def test_a_text_with_no_tokens_is_named(tmp_path):
    with pytest.raises(RequestError, match=r"inputs\[1\] is empty"):
        vectors(load(save_base(tmp_path, "qwen3")), ["a", ""])


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    save_embedder(tmp_path, [modules.Pooling(WIDTH), modules.Dense(WIDTH, 4)])
    with pytest.raises(StartupError, match="--quantize does not apply"):
        load(tmp_path, quantize="q8")
    edit(tmp_path / "2_Dense/config.json", activation_function="mine.Wave")
    with pytest.raises(StartupError, match=r"mine\.Wave"):
        load(tmp_path)
    edit(tmp_path / "1_Pooling/config.json", pooling_mode="median")
    with pytest.raises(StartupError, match="'median'"):
        load(tmp_path)
    listing = tmp_path / "modules.json"
    listing.write_text(listing.read_text().replace(".Dense", ".LSTM"))
    with pytest.raises(StartupError, match="LSTM at position 2"):
        load(tmp_path)
    with pytest.raises(StartupError, match="classifier with 3 labels"):
        load(save_base(tmp_path / "nli", loader=transformers.AutoModelForSequenceClassification, num_labels=3))


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "GPT2LMHeadModel", "Gemma3ForConditionalGeneration"])
def test_a_model_that_generates_has_no_recipe(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert read_recipe(tmp_path) is None


def test_the_folders_of_modules_are_downloaded():
    wanted = ["config.json", "model.safetensors", "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
    wanted += ["config_sentence_transformers.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    wanted += ["3_Dense/config.json", "3_Dense/pytorch_model.bin"]
    others = ["2_Dense/pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"]
    assert needed_files(wanted + others, "everything", with_code=False) == sorted(wanted)
