"""Keeps a server full of a batch's rows, and decides which failures are a row's result and which are tried again."""

import asyncio
import json
import math
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import aiohttp

from tokenport_cli.batch.files import BadRow, Request, Results

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)  # an answer may take any time
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)
_UNAVAILABLE = (502, 503, 504)
_REDIRECTS_TO_A_GET = (301, 302, 303)  # which loses the body
_TRIES_AFTER_A_FAULT = 3  # a 500
_LONGEST_PAUSE = 120
_MODEL_REFUSED = re.compile(r'"model_not_(found|allowed)"')


class Sender:
    def __init__(
        self,
        url: str,
        key: str | None,
        model: str | None,
        patience: float,
        results: Results,
        on_result: Callable[[], object],
    ) -> None:
        self._root = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._model = {"model": model} if model else {}
        self._patience, self._results, self._on_result = patience, results, on_result
        self._down_since: float | None = None
        self._left_out: Counter[str] = Counter()  # rows that a healthy server did not answer, by its last reply
        self._silent: set[str] = set()  # models with such a row and no answer since, whose rows do not wait in turn

    async def send_all(self, rows: Iterator[Request | BadRow], concurrency: int) -> None:
        """Raises ValueError for a failure that is no row's own. Rows that were not answered then have no result."""

        async def work() -> None:
            for row in rows:
                if isinstance(row, BadRow):
                    self._results.add_error(row)
                elif answer := await self._answer(session, row):
                    self._results.add_response(row, *answer)
                self._on_result()

        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=_TIMEOUT) as session:
            await self._check_address(session)
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(concurrency):
                        workers.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        if left := self._left_out:
            raise ValueError(
                f"The server is up, but gave no answer to {left.total():,} of the rows for {self._patience:g} s. "
                f"Run this again to try those. {left.most_common(1)[0][0]}"
            )

    async def _check_address(self, session: aiohttp.ClientSession) -> None:
        """Or a mistyped address would give every row a refusal for its result, which no later run would replace."""
        try:
            async with session.get(f"{self._root}/v1/models") as response:
                if response.status == 404:
                    raise ValueError(f"{self._root} has no /v1/models. Check --url.")
                if response.status == 403:
                    raise ValueError(
                        f"{self._root} refuses this caller: {(await response.text(errors='replace'))[:300]}"
                    )
                if any(earlier.status in _REDIRECTS_TO_A_GET for earlier in response.history):
                    raise ValueError(f"{self._root} redirects to {response.url.origin()}. Give --url the new address.")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ValueError(f"No server answers at {self._root}: {error}") from None

    async def _answer(self, session: aiohttp.ClientSession, row: Request) -> tuple[int, str | None, Any] | None:
        """None if the row is left for another run, as when its model sleeps or a proxy will not wait for its answer."""
        body = {key: value for key, value in row.body.items() if key not in ("stream", "stream_options")} | self._model
        faults, pause, give_up_at = 0, 0.25, math.inf
        model = str(body.get("model"))
        while True:
            try:
                async with session.post(self._root + row.route, json=body) as response:
                    status, headers, text = response.status, response.headers, await response.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                self._note_outage(str(error) or type(error).__name__)
            else:
                if status == 401:
                    raise ValueError("The server needs another key. Give it with --api-key or TOKENPORT_API_KEY.")
                if self._model and status in (403, 404) and _MODEL_REFUSED.search(text):
                    raise ValueError(f"The server refuses --model: {text[:300]}")
                if status in _UNAVAILABLE:
                    cause = f"HTTP {status}: {text[:300]}"
                    if not await self._is_healthy(session):
                        self._note_outage(cause)
                    elif time.monotonic() >= give_up_at or model in self._silent:
                        self._left_out[cause] += 1
                        self._silent.add(model)
                        return None
                    else:
                        self._down_since, give_up_at = None, min(give_up_at, time.monotonic() + self._patience)
                else:
                    self._down_since, faults = None, faults + (status >= 500)
                    self._silent.discard(model)
                    if status != 429 and (status < 500 or faults == _TRIES_AFTER_A_FAULT):
                        return status, headers.get("x-request-id"), _parsed(text)
                if (asked := headers.get("retry-after", "")).isdecimal():
                    pause = min(int(asked), _LONGEST_PAUSE)
            await asyncio.sleep(pause * random.uniform(1, 1.5))  # so that the rows do not all come back at once
            pause = min(2 * pause or 0.25, 8)

    async def _is_healthy(self, session: aiohttp.ClientSession) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.get(f"{self._root}/health", timeout=_HEALTH_TIMEOUT) as response:
                return response.status == 200
        return False

    def _note_outage(self, cause: str) -> None:
        self._down_since = self._down_since or time.monotonic()
        if time.monotonic() - self._down_since >= self._patience:
            raise ValueError(f"The server has been down for {self._patience:g} s. Run this again to go on. {cause}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # a proxy's page, perhaps
        return text
