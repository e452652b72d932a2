"""What goes into an engine and what comes out. All of it crosses a process boundary as msgpack."""

from typing import Literal

from msgspec import Struct

Finish = Literal["stop", "length", "error", "grammar_error"]
Tier = Literal["cache", "host", "disk"]  # the KV cache itself, and those under it


CONTROL = b"\xff"  # no UTF-8 has this byte


class Vocabulary(Struct, frozen=True):
    """What an engine is told of the tokenizer, once, before its first request."""

    size: int  # ids from here up are never sampled
    missing: tuple[int, ...] = ()  # nor are these, which the tokenizer skips
    end_tokens: tuple[int, ...] = ()
    pieces: tuple[bytes, ...] = ()  # each token's bytes, after `CONTROL` where no text may match it


class Sampling(Struct, frozen=True, kw_only=True):
    """Validated, with the model's defaults filled in."""

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    penalty_window: int = -1  # the penalties count this many of the last tokens, or all
    logit_bias: dict[int, float] = {}  # minus infinity rules a token out
    never_first: tuple[int, ...] = ()  # tokens that no answer begins with


class ThoughtBudget(Struct, frozen=True, kw_only=True):
    tokens: int  # between the tags
    open: bytes  # as `Vocabulary.pieces` spell it; empty where the prompt has opened the thought
    close: bytes
    closing_tokens: list[int]


class PromptImage(Struct, frozen=True, kw_only=True):
    digest: bytes  # of its file and its request's salt
    data: bytes  # the file, which decodes
    runs: tuple[tuple[int, int], ...]  # where the tokens start and end whose embeddings the tower makes; not at the end
    filler: int = 0  # the token that those stand for, wherever the model reads more of a token than its embedding
    both_ways: bool = False  # a run's tokens see each other, so a chunk cannot end inside one
    columns: int = 0  # if not 0, its one run is a grid so wide, on which the rope's positions lie


class TokenRequest(Struct, frozen=True, kw_only=True, tag=True):
    """A validated request: the prompt is not empty, and fits the context with `max_tokens` more."""

    prompt: list[int]
    images: tuple[PromptImage, ...] = ()  # in the order of their tokens
    max_tokens: int  # 0 only reads the prompt
    sampling: Sampling = Sampling()
    # The tokens that each choice has so far, by its index: none, unless it goes on from another replica.
    choices: dict[int, list[int]]
    min_tokens: int = 0  # until then, `stop_tokens` are never sampled
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives
    score_prompt: bool = False  # needs `logprobs`
    processed_logprobs: bool = False  # a drawn token is scored by the distribution that it was drawn from
    grammar: str = ""  # for llguidance; a choice ends when it allows nothing more
    json_schema: str = ""  # where `grammar` is nothing but this schema, for an engine that takes schemas itself
    thought_budget: ThoughtBudget | None = None
    tenant: bytes = b""  # each has its share of the running places
    cache_salt: bytes = b""  # only requests with the same one share cached prefixes
    priority: int = 0  # among one tenant's requests, lower goes first
    adapter: str = ""  # the digest of a LoRA that the engine holds


class Score(Struct, array_like=True, gc=False):
    """A token's logprob, and the likeliest (token, logprob) pairs at its position."""

    logprob: float
    alternatives: list[tuple[int, float]]
    rank: int = 0  # from 1, where its request scores the prompt


class PromptRead(Struct, array_like=True, tag=0, gc=False):
    """A request's first event. `scores` is for the prompt's second token onward, if asked for."""

    cached_tokens: int
    scores: list[Score] | None = None


class TokenMade(Struct, array_like=True, tag=1, gc=False):
    choice: int
    token: int | None  # None when a choice ends without one: `max_tokens` is 0, its grammar is done, or it failed
    score: Score | None = None
    finish: Finish | None = None  # with "stop", `token` is one of the stop tokens
    error: str = ""


TokenEvent = PromptRead | TokenMade


class EngineStats(Struct, array_like=True, gc=False):
    """An engine between two steps. From `steps` on, the figures count from its start."""

    waiting: int = 0  # sequences, or an encoder's inputs
    running: int = 0
    blocks_used: int = 0
    blocks: int = 0
    window_blocks_used: int = 0
    window_blocks: int = 0
    states_used: int = 0
    states: int = 0
    steps: int = 0
    step_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    hit_tokens: dict[str, int] = {}  # that sequences did not compute as they started, by the tier that had them
