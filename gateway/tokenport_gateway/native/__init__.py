"""The routes that no vendor defines. Where other open servers have them, the spelling is theirs."""

from tokenport_gateway.core.routes import Route
from tokenport_gateway.native import plain_chat, rerank, status, tokenizer
from tokenport_gateway.openai import completions

ROUTES = (
    Route("/v1/rerank", rerank.rerank, rerank.RerankBody),
    Route("/v2/rerank", rerank.rerank, rerank.CohereBody),
    Route("/completion", completions.answer, completions.CompletionBody),
    Route("/chat", plain_chat.answer, plain_chat.PlainChatBody),
    Route("/tokenize", tokenizer.tokenize, tokenizer.TokenizeBody),
    Route("/detokenize", tokenizer.detokenize, tokenizer.DetokenizeBody),
    Route("/tokenizer_info", tokenizer.describe),
    Route("/health", status.health),
    Route("/live", status.live),
    Route("/", status.overview),
)
