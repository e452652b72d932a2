"""Adapters made by peft, and the engine's answers under them."""

import copy
import warnings

import peft
import torch

from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import PromptRead, Sampling, TokenRequest


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)


def train_lightly(folder, base, config, text):
    """Twenty steps at a rate of 1e-5, in float32. Saves, and returns the PeftModel."""
    config.task_type = "CAUSAL_LM"
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(copy.deepcopy(base).float(), config)
        optimizer = torch.optim.AdamW([weight for weight in tuned.parameters() if weight.requires_grad], lr=1e-5)
        for _ in range(20):
            tuned(input_ids=torch.tensor([text]), labels=torch.tensor([text])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned.eval()


def save_adapter(folder, base, config, seed=0, noise=0.08, **saving):
    """Move every trained weight at random, save, and return the PeftModel. `base` is left as it was."""
    config.task_type = "CAUSAL_LM"
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        tuned = peft.get_peft_model(copy.deepcopy(base), config)
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight += noise * torch.randn(weight.shape)
        tuned.save_pretrained(folder, **{"save_embedding_layers": False} | saving)
    return tuned.eval()


@torch.no_grad()
def peft_logprobs(model, text):
    ids = torch.tensor(text)
    logits = model(input_ids=ids[None]).logits[0, -len(text) : -1]  # virtual tokens come first
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def new_engine(started):
    return Engine(started.runner, started.limits)


def answer(engine, asked, new_tokens=6, score_prompt=True):
    """Run (prompt, adapter) pairs together. For each: all tokens, their logprobs, and how many were cached."""
    results = [[list(prompt), [], 0] for prompt, _ in asked]
    for number, (prompt, adapter) in enumerate(asked):
        request = TokenRequest(
            prompt=prompt,
            max_tokens=new_tokens,
            sampling=Sampling(temperature=0),
            choices={0: []},
            logprobs=0,
            score_prompt=score_prompt,
            adapter=adapter,
        )
        engine.add(number, request)
    while engine.busy:
        for number, event in engine.step():
            if isinstance(event, PromptRead):
                results[number][1:] = [score.logprob for score in event.scores or []], event.cached_tokens
            else:
                assert not event.error
                results[number][0].append(event.token)
                results[number][1].append(event.score.logprob)
    return [(tokens, torch.tensor(logprobs), cached) for tokens, logprobs, cached in results]


def gap(model, result):
    """The mean distance of a result of `answer` from a model's own logprobs."""
    tokens, logprobs, _ = result
    return (logprobs - peft_logprobs(model, tokens)).abs().mean().item()
