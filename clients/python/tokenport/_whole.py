"""A unary answer is the fold of its stream, whichever end folds it."""

from dataclasses import dataclass, field
from itertools import groupby

from tokenport.v1 import inference_pb2 as pb


@dataclass
class _Texts:
    """Merging appends to lists but replaces strings. Those are joined at the end, to keep the cost linear."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)


class WholeAnswer:
    """Folds a stream's events into the unary response."""

    def __init__(self) -> None:
        self._response = pb.GenerateResponse()
        self._texts: list[_Texts] = []

    async def write(self, event: pb.GenerateStreamResponse) -> None:
        kind = event.WhichOneof("event")
        if kind != "delta":
            getattr(self._response, kind).CopyFrom(getattr(event, kind))
            return
        delta = event.delta
        while len(self._texts) <= delta.index:
            self._response.choices.add()
            self._texts.append(_Texts())
        self._texts[delta.index].text.append(delta.text)
        self._texts[delta.index].reasoning.append(delta.reasoning)
        self._response.choices[delta.index].MergeFrom(delta)

    def response(self) -> pb.GenerateResponse:
        for choice, texts in zip(self._response.choices, self._texts, strict=True):
            choice.text, choice.reasoning = "".join(texts.text), "".join(texts.reasoning)
            calls = []
            for index, run in groupby(choice.tool_calls, lambda part: part.index):
                parts = list(run)
                arguments = "".join(part.arguments for part in parts)
                calls.append(pb.ToolCallPart(index=index, id=parts[0].id, name=parts[0].name, arguments=arguments))
            del choice.tool_calls[:]
            choice.tool_calls.extend(calls)
        return self._response
