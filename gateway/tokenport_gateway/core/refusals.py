"""Fields that change the answer on vLLM, llama.cpp or Ollama, each with the values at which it changes nothing.

Any other value is refused, unless the route's body declares the field. One that only tunes another, as `mirostat_tau`
does, is not listed: alone it has no effect there either.
"""

from collections.abc import Container, Mapping

Neutral = Mapping[str, Container[object]]


class _UpTo:
    def __init__(self, most: float) -> None:
        self._most = most

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and value <= self._most


# llama.cpp's own chain, which its web page sends unless the user has changed it.
_USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

_PROMPT: Neutral = {
    "add_generation_prompt": (True,),
    "chat_template": ("",),
    "context": ([],),
    "continue_final_message": (False,),
    "documents": ([],),
    "images": ([],),
    "input_extra": ([],),
    "input_prefix": ("",),
    "input_suffix": ("",),
    "parse_special": (True,),
    "prompt_embeds": (),
    "suffix": ("",),
    "system": ("",),
    "template": ("",),
    "truncate_prompt_tokens": (),
}
_SAMPLING: Neutral = {
    "adaptive_target": _UpTo(-1e-9),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": _UpTo(0),
    "logits_processors": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "samplers": (_USUAL_SAMPLERS, "edskypmxt"),
    "tfs_z": (1,),
    "top_n_sigma": _UpTo(0),
    "typ_p": (1,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "xtc_probability": (0,),
}
_FORM_AND_END: Neutral = {
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "guided_whitespace_pattern": ("",),
    "include_stop_str_in_output": (False,),
    "n_indent": (0,),
    "reasoning_budget_message": ("",),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "structural_tag": (),
    "t_max_predict_ms": _UpTo(0),
}
_REPLY: Neutral = {
    "echo": (False,),
    "include_reasoning": (True,),
    "logprob_token_ids": (),
    "logprobs": (False,),
    "n": (1,),
    "n_cmpl": (1,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens": (False,),
    "return_tokens_as_token_ids": (False,),
    "top_logprobs": (0,),
}

GENERATION_FIELDS: Neutral = {**_PROMPT, **_SAMPLING, **_FORM_AND_END, **_REPLY}
TOKENIZING_FIELDS: Neutral = {**_PROMPT, "return_token_strs": (False,), "with_pieces": (False,)}
# For embedding and reranking.
ENCODING_FIELDS: Neutral = {
    "activation": (True,),
    "add_special_tokens": (True,),
    "chat_template": ("",),
    "chat_template_kwargs": ({},),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": ("",),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "normalize": (True,),
    "parse_special": (False,),
    "truncate_prompt_tokens": (),
    "truncation_side": (),
    "use_activation": (True,),
}
