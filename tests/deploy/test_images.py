import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.deploy.checks import GATEWAY, MODEL_SERVER, ROOT, settings
from tests.gateway.scripted import Http, running_backend

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize("image", [GATEWAY, *MODEL_SERVER.values()])
def test_an_image_is_not_root_and_checks_a_port_that_it_opens(image):
    flags = settings(image.entrypoint, image.env)
    assert image.user == "10001:10001"
    assert f"127.0.0.1:{flags.get('health_port') or flags['port']}" in settings(image.health, {})["address"]


def test_the_images_groups_say_what_the_project_says():
    groups, project = PROJECT["dependency-groups"], PROJECT["project"]
    assert set(groups["gateway"]) <= set(project["dependencies"])
    assert groups["tracing"] == project["optional-dependencies"]["tracing"]


def python_and_user():
    """Root's own Python may be closed to others, so root borrows the system's, if that will do, to be user 10001."""
    system, fit = shutil.which("python3", path=os.defpath), "import ensurepip, tomllib"
    if os.getuid() == 0 and system and subprocess.run([system, "-c", fit]).returncode == 0:
        # Popen's own `user` would fork this process, which gRPC does not survive.
        become = "import os, sys; os.setgroups([]); os.setgid(10001); os.setuid(10001)"
        return system, [system, "-c", f"{become}; os.execvp(sys.argv[1], sys.argv[1:])"]
    return sys.executable, []


def install(image, folder, python):
    """Take the image's own COPY and pip steps, under `folder`. Returns the environment of its command."""
    context, source = folder / "context", folder / "src"
    context.mkdir()
    source.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        elif (ROOT / name).exists():
            shutil.copy(ROOT / name, context)
    path = os.pathsep.join([f"{folder}/venv/bin", os.defpath])
    for verb, rest in image.steps:
        if verb == "COPY":
            subprocess.run(["cp", "-R", *rest.split()[:-1], source], cwd=context, check=True)
        elif verb == "RUN" and "pip install" in rest:
            step = rest.replace("python -m venv /opt/venv", shlex.join([python, "-m", "venv", f"{folder}/venv"]))
            assert step != rest or (folder / "venv").exists()  # or pip would be the machine's own
            subprocess.run(step, shell=True, cwd=source, env=os.environ | {"PATH": path}, check=True)
    return image.env | {"PATH": f"{folder}/venv/bin"}


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the steps are shell commands")
def test_the_gateways_steps_give_a_working_gateway_with_no_torch():
    with tempfile.TemporaryDirectory() as folder, running_backend() as backend:
        os.chmod(folder, 0o755)
        python, as_user = python_and_user()
        env = install(GATEWAY, Path(folder), python)
        assert not {path.name for path in Path(folder).glob("venv/lib/*/*/*")} & {"torch", "transformers", "numpy"}
        env |= {"TOKENPORT_HOST": "127.0.0.1", "OTEL_TRACES_EXPORTER": "console"}
        how = {"env": env, "cwd": "/", "stdout": subprocess.PIPE, "text": True}
        assert "model-server" in subprocess.run([*as_user, "tokenport", "--help"], check=True, **how).stdout
        command = [*as_user, *GATEWAY.entrypoint, "--backend", backend.address, "--port", "0"]
        with subprocess.Popen(command, **how) as gateway:
            try:
                api = Http(gateway.stdout.readline().split()[-1])
                assert api.chat().json["choices"][0]["message"]["content"] == "Hello"
                assert "tokenport_gateway_requests_total" in api.get("/metrics").text
                health = [word.replace("http://127.0.0.1:8000", api.url) for word in GATEWAY.health]
                subprocess.run([*as_user, *health], check=True, **how)
            finally:
                gateway.terminate()
            assert "POST /v1/chat/completions" in gateway.stdout.read()  # its span, sent as it stopped
        assert gateway.returncode == 0
