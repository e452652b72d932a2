"""A unary answer is the fold of its stream, whichever end folds it."""

from itertools import groupby

from tokenport.v1 import inference_pb2 as pb


class WholeAnswer:
    """Folds a stream's events into the unary response."""

    def __init__(self) -> None:
        self._response = pb.GenerateResponse()
        self._pieces: list[list[pb.Choice]] = []

    async def write(self, event: pb.GenerateStreamResponse) -> None:
        kind = event.WhichOneof("event")
        if kind != "delta":
            getattr(self._response, kind).CopyFrom(getattr(event, kind))
            return
        delta = event.delta
        while len(self._pieces) <= delta.index:
            self._response.choices.add()
            self._pieces.append([])
        self._pieces[delta.index].append(delta)
        self._response.choices[delta.index].MergeFrom(delta)

    def response(self) -> pb.GenerateResponse:
        # Merging appends to lists but replaces strings. Those are joined here, to keep the cost linear.
        for choice, pieces in zip(self._response.choices, self._pieces, strict=True):
            choice.text = "".join(piece.text for piece in pieces)
            choice.reasoning = "".join(piece.reasoning for piece in pieces)
            del choice.tool_calls[:]
            for index, run in groupby((part for piece in pieces for part in piece.tool_calls), lambda part: part.index):
                parts = list(run)
                arguments = "".join(part.arguments for part in parts)
                choice.tool_calls.add(index=index, id=parts[0].id, name=parts[0].name, arguments=arguments)
        return self._response
