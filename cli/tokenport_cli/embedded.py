"""`tokenport.Server`: serves a model from inside the program that holds it."""

import asyncio
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours, which then runs first)
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Self

from tokenport_cli.addresses import Address
from tokenport_cli.banner import banner
from tokenport_cli.model_settings import MODEL_SETTINGS, model_options
from tokenport_cli.running import serve_until
from tokenport_cli.settings import find, read_values, unknown
from tokenport_cli.site import PROCESS_SETTINGS, SITE_SETTINGS, Site
from tokenport_server.catalog.catalog import Catalog, Listing
from tokenport_server.catalog.load_lent import LentModel
from tokenport_server.catalog.loras import Loras
from tokenport_server.catalog.residency import Limits
from tokenport_server.errors import Reason, RequestError, StartupError
from tokenport_server.options import LOADING, ModelOptions
from tokenport_server.text.model import ServedModel

_START_SECONDS = 2  # for another thread that is about to call `start`


class Server:
    """Serves a loaded model over HTTP and gRPC, as `tokenport serve` does, and gives it back unchanged.

    `model` is a transformers or PEFT model, or a wrapper that has `.model` and `.tokenizer`. Leave it alone while it is
    served. `fused=True` serves a copy on the fused decoder instead. The other keywords are the flags of
    `tokenport serve`, such as `name`, `port`, `api_key` and `adapter`.
    """

    def __init__(self, model: Any, tokenizer: Any = None, *, fused: bool = False, **flags: Any) -> None:
        self._model = LentModel(model, tokenizer, fused=fused)
        self._options, self._site = _read_flags(flags, self._model.name)
        if self._options.engine.runner == "fused" and not fused:
            raise ValueError("The fused decoder needs a copy of the weights: give fused=True.")
        if self._options.adapters and self._model.has_adapter:
            raise ValueError("This model has a PEFT adapter already. Merge that in, or give its base with `adapter`.")
        self._run: _Run | None = None
        self._started = threading.Event()

    @property
    def url(self) -> str:
        """The root of the HTTP API, without /v1. Waits until the server is ready."""
        return self._ready().url

    @property
    def grpc_address(self) -> str:
        """HOST:PORT, as `Client` takes it. Waits until the server is ready."""
        return self._ready().grpc_address

    def start(self, *, block: bool = True) -> None:
        """Serve until `shutdown`, POST /shutdown or Ctrl-C; or with `block=False`, begin to and return at once."""
        if self._run and not self._run.ended.is_set():
            raise RuntimeError("This server is already running.")
        self._run = run = _Run(self._model, self._options, self._site)
        self._started.set()
        if block:
            try:
                _wait(run.settled)
                if run.banner:
                    print(run.banner, flush=True)
                _wait(run.ended)
            finally:
                run.stop()
            run.raise_failure()

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Raises TimeoutError after `timeout` seconds, and RuntimeError if the server has failed or stopped."""
        self._started.wait(_START_SECONDS)
        self._ready(timeout)

    def shutdown(self) -> None:
        """Return once the ports are closed and the model is restored. The server can then be started again."""
        self._started.clear()
        if self._run:
            self._run.stop()

    def update_weights(self, source: Any = None) -> str:
        """Serve the weights that the model now has, or those of another model or a folder. Returns the fingerprint.

        Open requests end on the old weights first. Raises ValueError for weights that are refused.
        """
        weights = os.fspath(source) if isinstance(source, str | os.PathLike) else self._model.weights(source)
        return self._ready().order(lambda catalog: catalog.update_weights("", weights))

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> str:
        """Add a LoRA, or replace the one of that name. Returns its fingerprint. Raises ValueError if it is refused."""
        return self._ready().order(lambda catalog: catalog.add_lora(name, "", os.fspath(path), replace=True))

    def sleep(self) -> None:
        """Free the engine's memory and give the model back, once open requests have ended. New ones are refused."""
        self._ready().order(lambda catalog: catalog.sleep(""))

    def wake(self) -> str:
        """Serve again after `sleep`. Returns the fingerprint."""
        return self._ready().order(lambda catalog: catalog.load(""))

    def __enter__(self) -> Self:
        self.start(block=False)
        try:
            self.wait_until_ready()
        except BaseException:
            self.shutdown()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _ready(self, timeout: float | None = None) -> "_Run":
        run = self._run
        if run is None:
            raise RuntimeError("This server has not been started.")
        if timeout is None:
            _wait(run.settled)
        elif not run.settled.wait(timeout):
            raise TimeoutError(f"The server is not ready after {timeout} seconds.")
        run.raise_failure()
        if run.ended.is_set():
            raise RuntimeError("This server has stopped.")
        return run


class _Run:
    """From one start to its end, on a thread with its own event loop: the caller's thread may be running another."""

    def __init__(self, model: LentModel, options: ModelOptions, site: Site) -> None:
        self.url = self.grpc_address = self.banner = ""
        self._site = site
        self.settled = threading.Event()  # it is ready, or never will be
        self.ended = threading.Event()
        self._failure: Exception | None = None
        try:
            loras = Loras([options])
        except StartupError as error:
            raise ValueError(str(error)) from None
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._catalog = catalog = Catalog(
            {options.name: partial(model.load, options)}, Limits(), preload=True, loras=loras
        )
        threading.Thread(target=self._serve, args=(catalog, site), name="tokenport", daemon=True).start()
        # `atexit` comes too late: Python first waits for the loop's worker threads, one of which follows the gateway.
        threading._register_atexit(_stop_at_exit, weakref.ref(self))  # type: ignore[attr-defined]

    def stop(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._stopping.set)
        _wait(self.ended)

    def order(self, call: Callable[[Catalog], Coroutine[Any, Any, Listing]]) -> str:
        """Wait for an admin's call. Returns the model's fingerprint, if it is loaded."""
        try:
            model = asyncio.run_coroutine_threadsafe(call(self._catalog), self._loop).result().model
        except RequestError as error:
            raise (ValueError if error.reason is Reason.INVALID_VALUE else RuntimeError)(str(error)) from None
        return model.fingerprint if model else ""

    def raise_failure(self) -> None:
        if self._failure:
            bug = None if isinstance(self._failure, StartupError) else self._failure
            raise RuntimeError(str(self._failure)) from bug

    def _serve(self, catalog: Catalog, site: Site) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(serve_until(self._stopping, catalog, site, self._on_ready))
        except Exception as error:
            self._failure = error
        finally:
            self.ended.set()
            self.settled.set()

    def _on_ready(self, model: ServedModel | None, grpc: Address, http: Address | None) -> None:
        assert model
        assert http
        self.url, self.grpc_address = f"{self._site.scheme}://{http.reachable()}", str(grpc.reachable())
        self.banner = banner(model, grpc, http, self._site)
        self.settled.set()


def _read_flags(given: dict[str, Any], name: str) -> tuple[ModelOptions, Site]:
    known = [*MODEL_SETTINGS, *SITE_SETTINGS, *PROCESS_SETTINGS]
    for key in given:
        if not (setting := find(known, key)):
            raise TypeError(f"The keyword {unknown(key, [each.key for each in known])}")
        if setting.flag.section == LOADING or setting in PROCESS_SETTINGS:
            raise TypeError(f"The keyword {key!r} is for `tokenport serve` only: this model is already loaded.")
    values = read_values(known, given)
    site = Site(**{setting.field: values.pop(setting.field) for setting in SITE_SETTINGS if setting.field in values})
    return model_options(name, **{"name": name} | values), site


def _wait(event: threading.Event) -> None:
    while not event.wait(0.2):  # on Windows, Ctrl-C cannot interrupt a wait that has no end
        pass


def _stop_at_exit(reference: "weakref.ref[_Run]") -> None:
    if run := reference():
        run.stop()
