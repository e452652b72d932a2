"""The playground under a path prefix, behind HAProxy."""

import socket
import subprocess

import pytest
from aiohttp.test_utils import unused_port

from tests.gateway.scripted import running_gateway
from tests.playground.acting import ask
from tests.programs import find_program
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

CONFIG = """
listen proxy
    mode http
    bind 127.0.0.1:{port}
    timeout connect 10s
    timeout client 10s
    timeout server 10s
    http-request deny unless {{ path_beg /llm }}
    {rewrite}
    server gateway {gateway}
"""


@pytest.mark.parametrize(("prefix", "rewrite"), [("/llm", ""), ("", r"http-request replace-path /llm(/.*) \1")])
def test_the_page_loads_and_chats(visit, backend, tmp_path, prefix, rewrite):
    port, config = unused_port(), tmp_path / "haproxy.cfg"
    with running_gateway(backend.address, path_prefix=prefix) as api:
        config.write_text(CONFIG.format(port=port, rewrite=rewrite, gateway=api.url.removeprefix("http://")))
        with subprocess.Popen([find_program("haproxy"), "-db", "-f", config]) as proxy:
            try:
                wait_until(lambda: is_listening(port))
                page = visit(f"http://127.0.0.1:{port}/llm{'' if prefix else '/'}")
                page.locator("#model option").wait_for(state="attached")
                assert ask(page, "Hi").inner_text().startswith("Hello")
            finally:
                proxy.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
