import json
from pathlib import Path

import click
import pytest
import yaml

from tests.deploy.checks import ROOT, Image, run_tool, settings


def compose(*flags, **env):
    return json.loads(run_tool("docker-compose", *flags, "config", "--format=json", **env))["services"]


def running(service):
    image = Image(service["build"]["dockerfile"], service["build"].get("target"))
    assert service["healthcheck"]["test"] == ["CMD", *image.health]
    return settings(image.entrypoint + service["command"], image.env | service["environment"])


def test_the_gateway_finds_model_servers_that_can_be_scaled():
    services = compose(TOKENPORT_API_KEY="one two", TOKENPORT_BACKEND_KEY="inner")
    assert services.keys() == {"gateway", "model-server"}
    gateway, server = running(services["gateway"]), running(services["model-server"])
    assert gateway["host"] == server["host"] == "0.0.0.0"
    assert gateway["backends"] == [f"model-server:{server['grpc_port']}"]
    assert (gateway["api_key"], gateway["backend_key"], server["api_key"]) == (("one", "two"), "inner", ("inner",))
    assert [(port["host_ip"], port["target"]) for port in services["gateway"]["ports"]] == [
        ("127.0.0.1", gateway["port"])
    ]
    assert not services["model-server"].keys() & {"ports", "container_name"}
    assert services["model-server"]["volumes"][0]["target"] == "/cache"
    for name, flags in (("gateway", gateway), ("model-server", server)):
        assert int(services[name]["stop_grace_period"].removesuffix("s")) > flags["grace_period"]


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize(
    ("env", "keys"),
    [
        ({}, ((), None, ())),
        ({"TOKENPORT_API_KEY": "one two"}, (("one", "two"), "one", ("one", "two"))),
        ({"TOKENPORT_API_KEY": "one", "TOKENPORT_BACKEND_KEY": ""}, (("one",), "one", ("one",))),
        ({"TOKENPORT_BACKEND_KEY": "inner"}, ((), "inner", ("inner",))),
    ],
)
def test_callers_keys_guard_the_model_servers_too(env, keys, in_a_file, tmp_path):
    (tmp_path / "env").write_text("".join(f'{name}="{value}"\n' for name, value in env.items()))
    services = compose(f"--env-file={tmp_path / 'env'}") if in_a_file else compose(**env)
    gateway, server = running(services["gateway"]), running(services["model-server"])
    assert (gateway["api_key"], gateway["backend_key"], server["api_key"]) == keys
    assert gateway["allowed_host"] == ("gateway",)


def test_an_empty_key_stops_both_tiers():
    for service in compose(TOKENPORT_API_KEY="").values():
        with pytest.raises(click.UsageError, match="set but empty"):
            running(service)


@pytest.mark.parametrize(("env", "gpus"), [({}, 1), ({"TOKENPORT_TENSOR_PARALLEL": "2"}, 2)])
def test_the_override_gives_the_model_server_its_gpus(env, gpus):
    server = compose("--file=docker-compose.yml", "--file=docker-compose.gpu.yml", **env)["model-server"]
    (device,) = server["deploy"]["resources"]["reservations"]["devices"]
    assert (server["build"]["target"], running(server)["device"]) == ("gpu", "cuda")
    assert device["count"] == running(server)["tensor_parallel"] == gpus


def test_the_monitoring_profile_scrapes_the_ports_that_are_open():
    services = compose("--profile=monitoring")
    mounts = [volume for name in ("prometheus", "grafana") for volume in services[name]["volumes"]]
    assert all(Path(volume["source"]).is_file() for volume in mounts if volume["type"] == "bind")
    jobs = yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yml").read_text())["scrape_configs"]
    assert {found["names"][0]: found["port"] for job in jobs for found in job["dns_sd_configs"]} == {
        "gateway": running(services["gateway"])["port"],
        "model-server": running(services["model-server"])["metrics_port"],
    }
