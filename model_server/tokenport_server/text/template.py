"""A chat to the tokens of its prompt, and the shape of its answer."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product

from tokenport_server.errors import IMAGE_REFUSED, RequestError, StartupError
from tokenport_server.text.formats import response_template
from tokenport_server.text.formats.description import markup_of
from tokenport_server.text.formats.history import (
    ARRANGEMENTS,
    RESULT_TAGS,
    Arrangement,
    Habits,
    Outline,
    fitted,
    outline,
)
from tokenport_server.text.formats.learn import learn
from tokenport_server.text.formats.learn_calls import probe_offer
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.grammar import OutputFormat
from tokenport_server.text.images import ImageWriter
from tokenport_server.text.markers import Markers
from tokenport_server.text.rendering import Guard, Renderer
from tokenport_server.text.request import Chat, Message, image_mark
from tokenport_server.text.tokenizer import Tokenizer
from tokenport_server.text.tools.offer import Tool

# For a model that has no template. What it renders begins as any text does, with BOS if the tokenizer adds one.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_TAIL_TOKENS = 96  # more than any markup that opens or closes a thought


class ChatTemplate:
    def __init__(self, sources: str | Mapping[str, str], tokenizer: Tokenizer, tool_format: str | None = None) -> None:
        """Of templates by name, as some models have, "tool_use" renders a chat with tools and "default" any other."""
        self.sources = {"default": sources} if isinstance(sources, str) else dict(sources)
        if "default" not in self.sources:
            raise StartupError(
                f"The chat templates are named {', '.join(self.sources)}, and none is the default. "
                "Choose one with --chat-template."
            )
        self.source = self.sources["default"]
        self._tokenizer = tokenizer
        self._renderer = Renderer(self.sources, tokenizer)
        if (response := tokenizer.pretrained.response_template) is not None:
            response_template.check(response)
        source = self.source + self.sources.get("tool_use", "")
        self.markers = Markers.of(tokenizer)
        self.format, self._habits = learn(self._renderer.probe, self.markers, source, response, tool_format)

        form = self.format
        markup = "".join([*markup_of(form.thought, form.wrapping, form.calls), *RESULT_TAGS])
        chosen = tokenizer.pretrained.chat_control_tokens
        added = tokenizer.markers.values()
        named = (text for text in added if text in markup or (text in source if chosen is None else text in chosen))
        self._guard = Guard(tokenizer, {*self.markers.hidden, *named})
        # A format that the model was not trained on is text to it, even where the tokenizer has tokens for its markup.
        self._markup_is_text = not (self._habits.lists_tools or self._habits.writes_calls)
        if self._markup_is_text:
            self.markers = Markers.of(tokenizer, self.markers.tokens_in([*form.calls.markup(), *RESULT_TAGS]).keys())
        self.end_tokens, self.end_strings = self._ends()
        self._keeps_all = lru_cache(256)(self._keeps)
        self._probe_tools = probe_offer().shown
        options = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations"}

    def encode(self, chat: Chat, images: ImageWriter | None = None) -> list[int]:
        """Control tokens that the template writes count as such; those in the messages stay text."""
        if taken := self._reserved & chat.variables.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)!r}.", "chat.chat_template_kwargs")
        thought = self._prefilled_thought(chat)
        text = self._render(
            replace(chat, messages=chat.messages[:-1], continue_final_message=False) if thought else chat, images
        )
        try:
            ids = self._guard.encode(self._before_thought(text) + thought if thought else text)
        except ValueError as error:
            raise RequestError(f"The messages cannot be tokenized: {error}", "chat.messages") from error
        return self._tokenizer.with_bos(ids) if self.source == PLAIN_TEMPLATE else ids

    def with_ends(self, declared: Iterable[int]) -> frozenset[int]:
        """A checkpoint's end tokens and the template's, less any that only closes a thought."""
        thought = self.format.thought
        inner = self.markers.tokens_in([thought.close] if thought and self.end_tokens else ()).values()
        return frozenset(declared).difference(inner).union(self.end_tokens)

    def shape(self, chat: Chat, form: OutputFormat | None, prompt: list[int]) -> Shape:
        thought, continuing = self.format.thought, chat.continue_final_message
        if thought and (prefilled := self._prefilled_thought(chat)):
            thought = None if thought.close.strip() in prefilled else replace(thought, opened=True)
        elif thought:
            text = self._tokenizer.decode(prompt if continuing else prompt[-_TAIL_TOKENS:])
            thought = thought.after(text, continuing)
        tools = (self.format.calls, chat.offer) if chat.offer else None
        return Shape(self.markers, form, tools, thought, self.format.wrapping)

    def _render(self, chat: Chat, images: ImageWriter | None) -> str:
        """Tries the chat as it is given, then in ever plainer forms, until the template takes and keeps it all."""
        messages = list(map(self._guard.message, chat.messages))
        tools = list(map(self._guard.tool, chat.offer.shown if chat.offer else ()))
        variables = {name: self._guard.value(value) for name, value in chat.variables.items()}
        has_tools = tools or any(message.calls or message.role == "tool" for message in messages)
        sketch, continuing = outline(messages), chat.continue_final_message
        refusal, lost_images = "it would leave some of them out.", False
        ladder = self._habits.fallbacks() if has_tools else [self._habits]
        if images and self._image_probe.count(images.placeholder) == 1:
            ladder = [*(replace(habits, image_parts=True) for habits in ladder), *ladder]
        for habits, arrange in product(ladder, ARRANGEMENTS):
            if not self._keeps_all(sketch, min(len(tools), 2), habits, arrange, continuing):
                continue
            turns = arrange(self._fitted(messages, tools, habits))
            try:
                text = self._renderer.render(
                    turns,
                    tools if habits.lists_tools else (),
                    habits,
                    add_generation_prompt=not continuing,
                    continue_final_message=continuing,
                    **variables,
                )
            except Exception as error:  # a template can raise anything
                refusal = str(error).partition("\n")[0]
            else:
                if not all(tool.name in text for tool in tools):
                    continue
                if not images:
                    return text
                as_parts = [turn for turn in turns if habits.image_parts and turn.role == "user"]
                if written := images.write(self._guard.unescaped(text), as_parts, self._guard.mark):
                    return written
                lost_images = True
        if lost_images:
            raise RequestError(f"{IMAGE_REFUSED}: the model's chat template would leave it out.", "chat.messages")
        raise RequestError(f"The model's chat template refuses these messages: {refusal}", "chat.messages")

    @cached_property
    def _image_probe(self) -> str:
        """What the template writes for a chat with one image among a user's parts."""
        return self._renderer.probe([Message("user", image_mark(0) + "Probe")], (), Habits(image_parts=True))

    def _fitted(self, messages: Sequence[Message], tools: Sequence[Tool], habits: Habits) -> list[Message]:
        turns = fitted(messages, tools, self.format.calls, habits)
        return list(map(self._guard.message, turns)) if self._markup_is_text and turns != messages else turns

    def _keeps(self, sketch: Outline, tools: int, habits: Habits, arrange: Arrangement, continuing: bool) -> bool:
        """Whether the template shows all that it must of a chat's outline. A refusal is left to the chat itself."""
        shown = self._probe_tools[:tools]
        turns = arrange(fitted(sketch.messages, shown, self.format.calls, habits))
        text = self._renderer.probe(turns, shown * habits.lists_tools, habits, add_generation_prompt=not continuing)
        return not text or (sketch.is_kept_in(text) and all(tool.name in text for tool in shown))

    def _prefilled_thought(self, chat: Chat) -> str:
        """A final turn that holds only a thought, or begins with its markup, as the model would have written it."""
        thought, last = self.format.thought, chat.messages[-1]
        if not (thought and chat.continue_final_message and len(chat.messages) > 1) or last.calls:
            return ""
        opening, close = thought.open.strip(), thought.close.strip()
        if last.role == "assistant" and last.text.lstrip().startswith(opening):
            inside, closed, answer = last.text.lstrip().removeprefix(opening).partition(close)
            return opening + self._guard.value(inside) + closed + self._guard.value(answer)
        return thought.open.lstrip() + self._guard.value(last.reasoning) if last.reasoning and not last.text else ""

    def _before_thought(self, prompt: str) -> str:
        """A generation prompt, less the thought that it may have opened or closed."""
        thought = self.format.thought
        assert thought is not None
        for markup in (thought.open,) if thought.ends_message else (thought.close, thought.open):
            if prompt.rstrip().endswith(markup.strip()):
                prompt = prompt.rstrip().removesuffix(markup.strip())
        return prompt.rstrip() + lead if (lead := thought.open.partition(thought.open.strip())[0]) else prompt

    def _ends(self) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """An end is a token, or else a line of plain text such as the next speaker's name."""
        added = self._tokenizer.markers
        tokens, strings = [], []
        for end in self.format.ends:
            if starts := [token for token, text in added.items() if end.lstrip().startswith(text)]:
                tokens.append(max(starts, key=lambda token: len(added[token])))
            else:
                strings.append(end)
        return tuple(dict.fromkeys(tokens)), tuple(strings)
