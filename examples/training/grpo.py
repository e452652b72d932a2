"""Teach a model to write in short words: a GRPO-style loop with a LoRA, on a CPU."""

import re
import sys
from tempfile import TemporaryDirectory

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenport import Client, Server

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Last night,", "My dog", "In a small town", "This morning I"]
GROUP, LENGTH = 4, 10  # answers to a prompt, and tokens in each
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 16


def reward(text):
    """The share of its words that have at most three letters. The model soon finds that repeating one will do."""
    words = re.findall("[A-Za-z']+", text)
    return sum(len(word) <= 3 for word in words) / max(len(words), LENGTH / 2)


def logprobs_of(policy, rollouts):
    """Of each answer's tokens: [answers, LENGTH]. The prompts are padded on the left."""
    batch = tokenizer.pad({"input_ids": rollouts}, padding_side="left", return_tensors="pt")
    logits = policy(**batch, logits_to_keep=LENGTH + 1).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, batch["input_ids"][:, -LENGTH:, None])[..., 0]


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

with (
    Server(model, tokenizer, fused=True, port=0, grpc_port=0) as server,  # it serves a copy
    Client(server.grpc_address) as client,
    TemporaryDirectory() as folder,
):
    last_layers = r".*\.2\d\..*(o|down)_proj"  # so that the backward pass is short
    policy = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=64, target_modules=last_layers))
    optimizer = torch.optim.AdamW([weight for weight in policy.parameters() if weight.requires_grad], lr=5e-3)
    for step in range(ROUNDS):
        policy.save_pretrained(folder, save_embedding_layers=False)
        fingerprint = server.load_adapter("policy", folder)

        sampling = {"n": GROUP, "max_tokens": LENGTH, "ignore_eos": True, "temperature": 1, "seed": step}
        answers = [
            client.generate(prompt, model="policy", logprobs=0, processed_logprobs=True, **sampling)
            for prompt in PROMPTS
        ]
        assert all(answer.fingerprint == fingerprint for answer in answers)
        choices = [choice for answer in answers for choice in answer.choices]
        rollouts = [answer.prompt_token_ids + choice.token_ids for answer in answers for choice in answer.choices]
        sampled = torch.tensor([[entry.logprob for entry in choice.logprobs] for choice in choices])

        rewards = torch.tensor([reward(choice.text) for choice in choices]).view(-1, GROUP)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        ratios = (logprobs_of(policy, rollouts) - sampled).exp()
        loss = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step:3}  reward {rewards.mean():.2f}  {PROMPTS[0] + choices[0].text!r}", flush=True)
