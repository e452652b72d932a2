"""A web page that points its own name at this machine reads nothing."""

import re

import psutil
import pytest

from tests.gateway.scripted import Http
from tests.guard.stack import bearer
from tests.guard.test_access import CHAT, HI, command, serving, site
from tokenport._hosts import AllowedHosts
from tokenport_cli.access import allowed_hosts
from tokenport_cli.values import host_pattern

PAGE = {"Host": "pages.example:8000", "Origin": "http://pages.example:8000"}


@pytest.mark.parametrize(
    "host",
    ["LocalHost:80", "localhost.", "a.localhost", "127.0.0.1:1", "192.0.2.7", "[::1]:8", "host.docker.internal", ""],
)
def test_a_name_that_no_site_can_have_is_allowed(host):
    assert AllowedHosts().refusal(host) is None


@pytest.mark.parametrize(
    "host", ["pages.example", "localhost.pages.example", "127.0.0.1.pages.example:8000", "notlocalhost", "[::1", ":80"]
)
def test_any_other_is_refused(host):
    assert "--allowed-host" in AllowedHosts().refusal(host)


def test_the_operators_names_are_allowed_and_a_public_address_takes_any_unless_some_are_given():
    def answers(hosts):
        names = ("llm.test:443", "a.tunnel.test", "atunnel.test", "app.test")
        return [name for name in names if not hosts.refusal(name)]

    given = [host_pattern("https://LLM.test:8443/"), host_pattern("*.tunnel.test")]
    assert answers(allowed_hosts("127.0.0.1", given)) == ["llm.test:443", "a.tunnel.test"]
    assert answers(allowed_hosts("0.0.0.0", given)) == ["llm.test:443", "a.tunnel.test"]
    assert answers(allowed_hosts("::1", [], ["https://app.test", "*"])) == ["app.test"]
    assert len(answers(allowed_hosts("0.0.0.0", []))) == len(answers(allowed_hosts("localhost", ["*"]))) == 4
    for wrong in ("", "a.test,b.test", "llm.*"):
        assert "is not one name" in command("gateway", f"--allowed-host={wrong}").output


def test_every_http_port_of_a_server_checks_the_host(stack, capsys):
    with serving(stack, site(port=0, metrics_port=0, allowed_host=["llm.test"])) as (_, _, http):
        gateway, metrics = Http(f"http://{http}"), Http(re.search(r"Metrics on (\S+)/", capsys.readouterr().out)[1])
        assert gateway.send("POST", CHAT, HI, PAGE).refusal == (403, "host_not_allowed", None)
        assert stack.backend.streams.empty()
        for path in ("/", "/v1/models", "/docs", "/health"):
            assert gateway.send("GET", path, None, {"Host": PAGE["Host"]}).status == 403

        words = (
            word for child in psutil.Process().children() if child.status() != "zombie" for word in child.cmdline()
        )
        inner = [word.partition("=")[2] for word in words if word.startswith("--model-server-metrics-port=")][-1]
        for port in (gateway, metrics, Http(f"http://127.0.0.1:{inner}")):
            refused, read = port.send("GET", "/metrics", None, PAGE), port.get("/metrics")
            assert (refused.status, "tokenport_" in refused.text) == (403, False)
            assert (read.status, "tokenport_" in read.text) == (200, True)
        for port in (gateway, metrics):
            assert port.send("GET", "/metrics", None, {"Host": "llm.test"}).status == 200


def test_a_key_works_through_a_tunnel_of_any_name(stack):
    with stack.tiers(api_keys=["ann"]) as tiers:
        assert tiers.http.send("POST", CHAT, HI, PAGE | bearer("ann")).status == 200
        assert tiers.http.send("POST", CHAT, HI, PAGE).status == 401
        assert tiers.http.send("GET", "/metrics", None, PAGE).status == 403
