"""How long new weights take to serve, beside a plain read of their file.

python benchmarks/swap.py [MODEL]
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fleet import SMALL_MODEL
from servers import Entrant, started
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenport import Client, Server

_KEY = "the-benchmarks-admin"


@contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{what:34}{time.perf_counter() - began:6.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    name = parser.parse_args().model
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    with started(Entrant("tokenport", name, ours=True), f"--admin-key={_KEY}") as server:
        assert server.grpc_address
        with Client(server.grpc_address, api_key=_KEY) as client:
            for _ in range(3):
                print(f"{'The server holds':34}{server.megabytes():6.0f} MB")
                model.get_input_embeddings().weight.mul_(1.01)  # so that nothing is remembered of them
                with TemporaryDirectory() as folder:
                    model.save_pretrained(folder)
                    with timed("Reading the files"):
                        for file in Path(folder).iterdir():
                            file.read_bytes()
                    with timed("From a folder, with a first token"):
                        client.update_weights(folder)
                        client.chat("Hello", max_tokens=1)
            client.sleep()
            print(f"{'Asleep, it holds':34}{server.megabytes():6.0f} MB")
    with Server(model, AutoTokenizer.from_pretrained(name), fused=True, port=0, grpc_port=0) as own:
        for _ in range(2):
            with timed("From the model in memory"):
                own.update_weights()


if __name__ == "__main__":
    main()
