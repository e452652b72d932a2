"""An answer that another replica began. It comes from the caller, so it is checked as any input is."""

from dataclasses import dataclass

from tokenport_server.errors import Reason, RequestError


@dataclass(frozen=True)
class Made:
    """One choice so far."""

    tokens: list[int]
    finished: bool


@dataclass(frozen=True, kw_only=True)
class Resume:
    fingerprint: str
    prompt: list[int]  # as it was first read: a template can hold today's date
    choices: tuple[Made, ...]
    echoed: bool

    def open_choices(self) -> dict[int, list[int]]:
        return {index: made.tokens for index, made in enumerate(self.choices) if not made.finished}

    def check_model(self, fingerprint: str) -> None:
        if self.fingerprint != fingerprint:
            message = "This server's weights, tokenizer, template or quantization differ from those of the answer."
            raise RequestError(message, "resume.fingerprint", Reason.FINGERPRINT_MISMATCH)

    def check_request(self, echo: bool, max_tokens: int) -> None:
        for index, made in enumerate(self.choices):
            if len(made.tokens) > max_tokens:
                raise refusal(index, f"has {len(made.tokens):,} tokens; the request allows {max_tokens:,}")
            if echo and not self.echoed and (made.tokens or made.finished):
                raise refusal(index, "has begun before the echo")


def refusal(index: int, problem: str) -> RequestError:
    return RequestError(f"resume.choices[{index}] {problem}.", f"resume.choices[{index}]")
