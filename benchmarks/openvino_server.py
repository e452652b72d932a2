"""Puts OpenVINO GenAI, which is a library, behind as much of /v1/completions as `compare.py` uses.

    --peer 'OpenVINO=PYTHON benchmarks/openvino_server.py FOLDER --port {port}'

PYTHON has openvino-genai and aiohttp, and FOLDER a model in OpenVINO's format. It draws greedily and makes no text,
which favours it.
"""

import argparse
import asyncio
import itertools
import json

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web


class Completions:
    def __init__(self, folder: str, step_tokens: int) -> None:
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size, scheduling.max_num_batched_tokens = 1, step_tokens
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU")
        self._ids = itertools.count()

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Whichever request finds itself with nothing to read takes the next step, for all."""
        body, response = await request.json(), web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
        handle = self._pipeline.add_request(next(self._ids), openvino.Tensor(np.array([body["prompt"]])), config)
        await response.prepare(request)
        made = 0
        while made < body["max_tokens"]:
            await asyncio.sleep(0)
            if not handle.can_read():
                self._pipeline.step()
            if handle.can_read() and (count := sum(len(output.generated_ids) for output in handle.read().values())):
                made += count
                await _send(response, choices=[{"text": "."}])
        await _send(response, choices=[{"finish_reason": "length"}], usage={"completion_tokens": made})
        return response


async def _send(response: web.StreamResponse, **chunk: object) -> None:
    await response.write(f"data: {json.dumps(chunk)}\n\n".encode())


async def _models(_request: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "model"}]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--step-tokens", type=int, default=256)
    options = parser.parse_args()
    app, completions = web.Application(), Completions(options.folder, options.step_tokens)
    app.add_routes([web.get("/health", _models), web.get("/v1/models", _models)])
    app.add_routes([web.post("/v1/completions", completions.stream)])
    web.run_app(app, host="127.0.0.1", port=options.port, access_log=None)


if __name__ == "__main__":
    main()
