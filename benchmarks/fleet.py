"""Model servers and gateways on the loopback, as real processes, for the benchmarks that need several."""

import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress

import psutil
from aiohttp.test_utils import unused_port
from prometheus_client.parser import text_string_to_metric_families

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_READY_SECONDS = 600


class Service:
    """A `tokenport` command that serves metrics at `url`."""

    def __init__(self, port: int, http_port: int, *arguments: object) -> None:
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{http_port}"
        self._command = [sys.executable, "-m", "tokenport_cli", *map(str, arguments), f"--port={port}"]
        self.start()

    def start(self) -> None:
        self.process = psutil.Popen(self._command, stdout=subprocess.DEVNULL)

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.wait()

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def metric(self, name: str) -> float:
        """Summed over its labels. Raises LookupError if there is no such metric."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=10) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        if not (values := [sample.value for family in families for sample in family.samples if sample.name == name]):
            raise LookupError(name)
        return sum(values)

    def wait_for(self, name: str, value: float) -> None:
        deadline = time.monotonic() + _READY_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, LookupError):
                if self.metric(name) == value:
                    return
            time.sleep(0.1)
        sys.exit(f"{' '.join(self._command[3:])} did not come to {name} = {value}.")


class Fleet(ExitStack):
    """Leaving it stops all that it started."""

    def replicas(self, count: int, model: str, *flags: object) -> list[Service]:
        started = []
        for _ in range(count):
            metrics = unused_port()
            started.append(Service(unused_port(), metrics, "model-server", model, f"--metrics-port={metrics}", *flags))
            self.callback(started[-1].stop)
        for replica in started:
            replica.wait_for("tokenport_model_loaded", 1)
        return started

    def gateway(self, addresses: list[str], *flags: object) -> Service:
        port = unused_port()
        gateway = Service(port, port, "gateway", f"--backend={','.join(addresses)}", *flags)
        self.callback(gateway.stop)
        gateway.wait_for("tokenport_gateway_ready_replicas", len(addresses))
        return gateway
