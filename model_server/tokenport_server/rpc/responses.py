"""Answer events and model descriptions as protobuf."""

from collections.abc import Container, Iterable

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.catalog.catalog import Listing
from tokenport_server.engine.messages import Score
from tokenport_server.text.answer import AnswerEvent, Delta, Echo
from tokenport_server.text.encoder import kind_of
from tokenport_server.text.model import Job, ServedModel
from tokenport_server.text.tokenizer import Tokenizer

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def accepted(job: Job, model: ServedModel) -> pb.GenerateStreamResponse:
    return pb.GenerateStreamResponse(
        accepted=pb.Accepted(
            request_id=job.request.id,
            model=model.name,
            prompt_token_ids=job.tokens.prompt,
            seed=job.request.seed,
            fingerprint=model.fingerprint,
        )
    )


def stream_event(event: AnswerEvent, tokenizer: Tokenizer, hidden_tokens: Container[int]) -> pb.GenerateStreamResponse:
    # Filled in place, since a message that is passed to a constructor is copied.
    response = pb.GenerateStreamResponse()
    if isinstance(event, Delta):
        delta = response.delta
        delta.index, delta.text = event.index, event.text
        delta.token_ids.extend(event.token_ids)
        if event.reasoning:
            delta.reasoning = event.reasoning
        for call in event.calls:
            delta.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
        if event.scores:
            _add_logprobs(delta, event.token_ids, event.scores, tokenizer)
            for entry in delta.logprobs:
                entry.control = entry.token_id in hidden_tokens
        if event.finish:
            delta.finish_reason, delta.stop_string = _FINISH_REASONS[event.finish], event.stop_string
    elif isinstance(event, Echo):
        response.echo.text = event.text
        if event.scores is not None:
            _add_logprobs(response.echo, event.token_ids, [None, *event.scores], tokenizer)
    else:
        usage = response.usage
        usage.prompt_tokens, usage.completion_tokens = event.prompt_tokens, event.completion_tokens
        usage.cached_tokens, usage.reasoning_tokens = event.cached_tokens, event.reasoning_tokens
    return response


def listed(listing: Listing) -> pb.Model:
    described = describe(listing.model) if listing.model else pb.Model(name=listing.name)
    described.MergeFrom(
        pb.Model(created=listing.created, parent=listing.parent, state=f"MODEL_STATE_{listing.state.name}")
    )
    return described


def describe(model: ServedModel) -> pb.Model:
    names, kind = model.tokenizer.pretrained, kind_of(model)
    return pb.Model(
        name=model.name,
        kind=f"MODEL_KIND_{kind.upper()}",
        context_length=model.info.context_length,
        device=model.info.device,
        dtype=model.info.dtype,
        quantization=model.info.quantization,
        runner=model.info.runner,
        tool_format=model.template.format.name if kind == "generation" else "",
        takes_images=model.layout is not None,
        fingerprint=model.fingerprint,
        created=model.created,
        tokenizer=pb.TokenizerInfo(
            vocab_size=model.vocab_size,
            bos_token=names.bos_token,
            eos_token=names.eos_token,
            pad_token=names.pad_token,
            chat_template=model.template.source if kind == "generation" else "",
        ),
    )


def _add_logprobs(
    target: pb.Choice | pb.Echo, tokens: list[int], scores: Iterable[Score | None], tokenizer: Tokenizer
) -> None:
    for token, score in zip(tokens, scores, strict=True):
        entry = target.logprobs.add(token_id=token, token=tokenizer.piece(token))
        if score is not None:
            entry.logprob = score.logprob
            if isinstance(target, pb.Echo):
                entry.rank = score.rank
            for other, logprob in score.alternatives:
                entry.alternatives.add(token_id=other, token=tokenizer.piece(other), logprob=logprob)
