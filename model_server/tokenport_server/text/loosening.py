"""A tool that is not strict never fails a chat: where its schema cannot be compiled, a simpler one stands in."""

import asyncio
from dataclasses import replace

from tokenport_server.errors import RequestError
from tokenport_server.text.model import Job, ServedModel
from tokenport_server.text.request import Chat, Request


def prepared(model: ServedModel, request: Request, refusal: RequestError | None = None) -> Job:
    """As `model.prepare`, which may find the tools' grammar too large. `refusal` is that of an earlier trial."""
    while True:
        if refusal:
            chat = request.prompt
            if not (isinstance(chat, Chat) and chat.offer and (offer := chat.offer.loosened(refusal.field))):
                raise refusal
            request = replace(request, prompt=replace(chat, offer=offer))
        try:
            return model.prepare(request)
        except RequestError as error:
            refusal = error


async def tried(model: ServedModel, job: Job) -> Job:
    """The job, or one with the same prompt and looser tools, once its grammar has passed its trial."""
    while True:
        try:
            await model.try_grammar(job)
            return job
        except RequestError as refusal:
            job = await asyncio.to_thread(prepared, model, job.request, refusal)
