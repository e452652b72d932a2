"""A chat's images in its prompt: the markup that stands for each, and where its tokens then lie."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from tokenport_server.engine.messages import PromptImage
from tokenport_server.errors import IMAGE_REFUSED, RequestError
from tokenport_server.images.layouts import Layout, Markup, Run
from tokenport_server.text.request import IMAGE_MARK, Image, Message
from tokenport_server.text.tokenizer import Tokenizer


class ImageWriter:
    """Writes one chat's images into its rendered text, and notes their order, which fitting a chat may change.

    A user's images go to the template as parts, if it takes them, and come out as placeholders. Few templates show a
    tool's, so all others stay marks in the text.
    """

    def __init__(self, layout: Layout, tokenizer: Tokenizer, images: Sequence[Image]) -> None:
        self._layout, self._names, self._images = layout, tokenizer.markers, images
        if not {layout.token, layout.placeholder} <= self._names.keys():
            raise RequestError(f"{IMAGE_REFUSED}: this model's tokenizer has no token for one.", "chat.messages")
        self.placeholder = self._names[layout.placeholder]
        self._order: list[int] = []

    def write(self, text: str, as_parts: Sequence[Message], typed: str) -> str | None:
        """None if the template has lost or doubled an image. `typed` comes before a control token that is only text."""
        given = (int(number) for turn in as_parts for number in IMAGE_MARK.findall(turn.text))
        self._order = []

        def written(match: re.Match[str]) -> str:
            number = int(match[1]) if match[1] else next(given, -1)
            self._order.append(number)
            before, after = self._layout.around if match[1] else ([], [])
            return self._spelled([*before, *self._layout.markup(self._images[number].grid), *after])

        text = re.sub(f"{IMAGE_MARK.pattern}|(?<!{typed}){re.escape(self.placeholder)}", written, text)
        return text if sorted(self._order) == list(range(len(self._images))) else None

    def locate(self, prompt: list[int], field: str) -> tuple[PromptImage, ...]:
        """In the tokens of the text that was last written, or in those that another replica made of the same chat."""
        layout, images = self._layout, [self._images[number] for number in self._order]
        found, lengths = list(_runs(prompt, layout.token)), [layout.runs(image.grid) for image in images]
        if [end - start for start, end in found] != [n for each in lengths for n in each] or prompt[-1] == layout.token:
            raise RequestError(f"{IMAGE_REFUSED}: the prompt's image tokens do not match its images.", field)
        runs = iter(found)
        return tuple(
            PromptImage(
                digest=image.digest,
                data=image.data,
                runs=tuple(next(runs) for _ in own),
                filler=layout.filler,
                both_ways=bool(layout.longest_span),
                columns=image.grid.columns if layout.has_grid_positions else 0,
            )
            for image, own in zip(images, lengths, strict=True)
        )

    def _spelled(self, markup: Markup) -> str:
        names, run = self._names, self._names[self._layout.token]
        return "".join(
            run * piece.length if isinstance(piece, Run) else names[piece] if isinstance(piece, int) else piece
            for piece in markup
        )


def _runs(prompt: list[int], token: int) -> Iterator[tuple[int, int]]:
    start = 0
    for is_run, group in groupby(prompt, token.__eq__):
        end = start + len(list(group))
        if is_run:
            yield start, end
        start = end
