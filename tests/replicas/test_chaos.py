"""A real model on the CPU's fused decoder: whatever befalls a replica, each seeded answer is the undisturbed one."""

import os
import signal

import pytest

from tests.processes import SMALL_MODEL
from tests.replicas.cluster import Cluster
from tests.replicas.synthetic import TEMPLATE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    template = tmp_path_factory.mktemp("chaos") / "template.jinja"
    template.write_text(TEMPLATE)
    flags = ("--device", "cpu", "--threads", 1, "--grace-period", 0, "--step-timeout", 5, "--step-tokens", 128)
    with Cluster(SMALL_MODEL, "--chat-template", template, *flags, tokens=36) as cluster:
        cluster.start()
        cluster.replica.expect("Runner +fused")
        yield cluster


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP", "SIGTERM"])
def test_a_replica_gets_a_signal(cluster, name):
    victim = cluster.replica.process
    cluster.survives(lambda: victim.send_signal(getattr(signal, name)), replace=True)
    assert victim.wait() == (0 if name == "SIGTERM" else -signal.SIGKILL)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"], ids=["crashes", "freezes"])
def test_an_engine(cluster, name):
    engine = cluster.engine()
    cluster.survives(lambda: engine.send_signal(getattr(signal, name)))
    assert not engine.is_running()
