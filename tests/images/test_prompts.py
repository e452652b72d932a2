"""A chat's images become the tokens that transformers' processor makes of them."""

import random
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from tests.images.checkpoints import FAMILIES, Checkpoint, token_request
from tests.images.pictures import drawn, saved
from tests.tiny_models import edit_json
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.catalog.load_model import layout_under
from tokenport_server.errors import RequestError

A, B = drawn(), drawn(40, 100, seed=1)
SIZES = [(1, 1), (32, 32), (3, 200), (400, 7), *(random.Random(n).choices(range(4, 260), k=2) for n in range(25))]


def lengths(request):
    return [sum(end - start for start, end in image.runs) for image in request.images]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_image_of_any_size_has_the_processors_tokens(checkpoint, text_layer, name):
    for size in SIZES:
        turn = "user", "Look:", Image.new("RGB", size), "What is it?"
        own, request = checkpoint(name).inputs(turn), token_request(text_layer(name), turn)
        assert request.prompt == own["input_ids"][0].tolist(), size
        if "image_grid_thw" in own:
            assert 2 * request.images[0].columns == own["image_grid_thw"][0, 2]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_typed_placeholder_stays_text(text_layer, name):
    model, typed = text_layer(name), FAMILIES[name].placeholder + "".join(FAMILIES[name].tokens)
    plain, request = token_request(model, ("user", A)), token_request(model, ("user", typed, A))
    assert lengths(request) == lengths(plain)
    assert len(request.prompt) == len(plain.prompt) + len(typed)  # this tokenizer spells a text in bytes
    assert model.layout.token not in token_request(model, ("user", typed)).prompt


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_an_image_that_the_template_would_drop_is_written_as_a_users_is(text_layer, name):
    model = text_layer(name)
    as_user = token_request(model, ("user", "See", A), ("assistant", "Yes"), ("user", B))
    as_system = token_request(model, ("system", "See", A), ("assistant", "Yes"), ("user", B))
    assert model.detokenize(as_system.prompt) == model.detokenize(as_user.prompt).replace("user", "system", 1)
    assert [image.data for image in as_system.images] == [saved(A), saved(B)]


def test_a_tools_image_reaches_the_prompt_in_its_place(text_layer):
    model = text_layer("mistral3")
    request = token_request(model, ("user", A), ("assistant", "Wait"), ("tool", "shot", B, "taken"))
    assert [image.data for image in request.images] == [saved(A), saved(B)]
    assert model.detokenize(request.prompt).partition("shot")[2].replace("[IMG]", "").startswith("[IMG_BREAK]")


def test_a_resumed_answer_finds_its_images_in_the_prompt_that_it_began_with(text_layer):
    model, turn = text_layer("gemma3"), ("user", A, "and", B)
    first = token_request(model, turn)

    def resumed(prompt):
        resume = pb.Resume(fingerprint=model.fingerprint, prompt_token_ids=prompt, choices=[{"token_ids": [7]}])
        return token_request(model, turn, resume=resume)

    assert resumed(first.prompt).images == first.images
    assert resumed([9, *first.prompt]).images[0].runs[0][0] == first.images[0].runs[0][0] + 1
    for cut in first.images[1].runs[0]:
        with pytest.raises(RequestError, match=r"^Could not process image"):
            resumed(first.prompt[:cut])


def test_an_answer_does_not_go_on_without_the_images_that_it_began_with(text_layer):
    """Another replica may fail to fetch a skippable image, and then has a text in its place."""
    model = text_layer("gemma3")
    prompt = token_request(model, ("user", A)).prompt
    resume = pb.Resume(fingerprint=model.fingerprint, prompt_token_ids=prompt, choices=[{"token_ids": [7]}])
    with pytest.raises(RequestError, match=r"^Could not process image"):
        token_request(model, ("user", "It was skipped."), resume=resume)


def test_other_processors_have_other_fingerprints_and_share_no_cached_image(checkpoint, text_layer, tmp_path):
    copy = Checkpoint(shutil.copytree(checkpoint("gemma3").folder, tmp_path / "copy"), None, None)
    assert copy.served().fingerprint == text_layer("gemma3").fingerprint
    edit_json(file := copy.folder / "preprocessor_config.json", resample=0)
    assert copy.served().fingerprint != text_layer("gemma3").fingerprint
    before, after = (token_request(model, ("user", A)).images[0] for model in (text_layer("gemma3"), copy.served()))
    assert before.runs == after.runs
    assert before.digest != after.digest
    file.unlink()
    assert copy.served().layout is None


@pytest.mark.parametrize(("module", "takes_images"), [("language_model", True), ("vision_tower", False)])
def test_an_adapter_that_was_trained_on_the_tower_takes_no_images(text_layer, tmp_path, module, takes_images):
    save_file(
        {f"base_model.model.model.{module}.q_proj.lora_A.weight": np.zeros(1)}, tmp_path / "adapter_model.safetensors"
    )
    assert bool(layout_under(tmp_path, text_layer("gemma3").layout)) is takes_images


def test_a_processor_is_read_as_transformers_saves_it_now(checkpoint, text_layer, tmp_path):
    copy = Checkpoint(shutil.copytree(checkpoint("idefics3").folder, tmp_path / "copy"), None, None)
    (copy.folder / "preprocessor_config.json").unlink()
    checkpoint("idefics3").processor.save_pretrained(copy.folder)
    assert token_request(copy.served(), ("user", A), seed=1) == token_request(
        text_layer("idefics3"), ("user", A), seed=1
    )
