"""Makes an image's embeddings with transformers' processor and vision tower, which load when the first image comes."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenport_server.engine.messages import PromptImage
from tokenport_server.files.fingerprint import identity, settings_paths, weight_paths
from tokenport_server.images.layouts import Layout, read_layout

if TYPE_CHECKING:
    from tokenport_server.images.encoder import ImageEncoder


def open_tower(folder: Path, device: torch.device, dtype: torch.dtype, threads: int) -> "LazyTower | None":
    """None if the checkpoint takes no images."""
    layout = read_layout(folder)
    return LazyTower(folder, layout, device, dtype, threads) if layout else None


class LazyTower:
    """A `Tower`, for one image at a time."""

    def __init__(self, folder: Path, layout: Layout, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        self.layout, self.shares_cores = layout, device.type == "cpu"
        self._folder, self._device, self._dtype, self._threads = folder, device, dtype, threads
        self._identities = {file: identity(file) for file in (*settings_paths(folder), *weight_paths(folder))}
        self._encoder: ImageEncoder | None = None
        self.on_load: Callable[[], None] = lambda: None

    def encode(self, image: PromptImage, proceed: Callable[[], bool]) -> Future[Tensor]:
        result: Future[Tensor] = Future()

        def pause() -> None:
            if not proceed():
                raise CancelledError

        def work() -> None:
            try:
                torch.set_num_threads(self._threads)
                result.set_result(self._embeddings(image, pause))
            except Exception as error:
                result.set_exception(error)

        torch.get_num_threads()  # which fixes this thread's own count, before the other sets the default
        threading.Thread(target=work, name="tower", daemon=True).start()
        return result

    def _embeddings(self, image: PromptImage, pause: Callable[[], None]) -> Tensor:
        embeddings = (self._encoder or self._load()).encode(image.data, pause)
        if (made := embeddings.shape[1]) != (wanted := sum(end - start for start, end in image.runs)):
            raise ValueError(f"it made {made} embeddings for {wanted} tokens")
        return embeddings

    def _load(self) -> "ImageEncoder":
        from tokenport_server.images.encoder import ImageEncoder  # it brings transformers, which takes seconds

        self._check_files()
        encoder = ImageEncoder(self._folder, self.layout, self._device, self._dtype)
        self._check_files()
        self._encoder = encoder
        self.on_load()
        return encoder

    def _check_files(self) -> None:
        """The tower must be that of the text model, which may have been read days ago."""
        for file, before in self._identities.items():
            if identity(file) != before:
                raise ValueError(f"{file.name} has changed since the model was loaded. Load the model again")
