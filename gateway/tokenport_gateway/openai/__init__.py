"""OpenAI's chat completions, completions, embeddings and models."""

from tokenport_gateway.core.routes import Route
from tokenport_gateway.openai import chat, completions, embeddings, models

ROUTES = (
    Route("/v1/chat/completions", chat.answer, chat.ChatBody),
    Route("/v1/completions", completions.answer, completions.CompletionBody),
    Route("/v1/embeddings", embeddings.embed, embeddings.EmbeddingBody),
    Route("/v1/models", models.list_all),
    Route("/v1/models/{model:path}", models.look_up),
)
