import base64
import json

import pytest
import yaml

from tests.deploy.checks import GATEWAY, MODEL_SERVER, run_tool, settings

EVERYTHING = {
    "mesh": True,
    "mutualTlsSecret": "inner-tls",
    "secrets": {"hubToken": "hf_x", "apiKeys": ["one", "two"], "backendKey": "inner"},
    "podMonitor": {"enabled": True},
    "gateway": {
        "tlsSecret": "outer-tls",
        "keyFileSecret": "teams",
        "args": ["--workers=2"],
        "podAnnotations": {"a": "b"},
    },
    "modelServer": {
        "gpus": 2,
        "replicas": 30,
        "args": ["--generation-defaults", '{"top_k": 5}'],
        "env": [{"name": "TOKENPORT_MAX_QUEUE", "value": "64"}],
        "resources": {"limits": {"memory": "64Gi"}},
    },
}


class Release:
    def __init__(self, values, name="r"):
        flags = [f"--set-json={key}={json.dumps(value)}" for key, value in values.items()]
        run_tool("helm", "lint", "--strict", "deploy/helm", *flags)
        documents = yaml.safe_load_all(run_tool("helm", "template", name, "deploy/helm", "--namespace=ns", *flags))
        self.objects = list(filter(None, documents))

    def get(self, kind, name):
        (found,) = (each for each in self.objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
        return found

    def spec(self, kind, tier):
        return self.get(kind, f"r-tokenport-{tier}")["spec"]

    def pod(self, tier):
        return self.spec("Deployment", tier)["template"]["spec"]

    def container(self, tier):
        return self.pod(tier)["containers"][0]

    def env(self, tier):
        def value(entry):
            if "value" in entry:
                return entry["value"]
            source = entry["valueFrom"]["secretKeyRef"]
            return base64.b64decode(self.get("Secret", source["name"])["data"][source["key"]]).decode()

        return {entry["name"]: value(entry) for entry in self.container(tier)["env"]}

    def flags(self, tier):
        image = GATEWAY if tier == "gateway" else MODEL_SERVER["cpu"]
        return settings(image.entrypoint + self.container(tier)["args"], image.env | self.env(tier))


@pytest.fixture(scope="module")
def plain():
    return Release({})


@pytest.fixture(scope="module")
def full():
    return Release(EVERYTHING)


@pytest.mark.parametrize("tier", ["gateway", "model-server"])
def test_each_tier_is_selected_guarded_and_scaled_by_itself(plain, full, tier):
    for release in (plain, full):
        deployment, pod, flags = release.spec("Deployment", tier), release.pod(tier), release.flags(tier)
        labels = deployment["template"]["metadata"]["labels"]
        assert release.spec("Service", tier)["selector"] == labels
        assert (
            release.spec("PodDisruptionBudget", tier)["selector"] == deployment["selector"] == {"matchLabels": labels}
        )
        scaler = release.spec("HorizontalPodAutoscaler", tier)
        assert scaler["scaleTargetRef"]["name"] == f"r-tokenport-{tier}"
        assert scaler["minReplicas"] <= scaler["maxReplicas"]
        assert "replicas" not in deployment
        assert pod["enableServiceLinks"] is False
        assert str(pod["securityContext"]["runAsUser"]) == GATEWAY.user.partition(":")[0]
        assert pod["terminationGracePeriodSeconds"] > flags["grace_period"] + 5
        mounts = release.container(tier)["volumeMounts"]
        assert {mount["name"] for mount in mounts} == {volume["name"] for volume in pod["volumes"]}
        files = [value for value in flags.values() if str(value).startswith(("/tls", "/keys"))]
        assert {file.rpartition("/")[0] for file in files} <= {mount["mountPath"] for mount in mounts}


def test_gateways_dial_the_headless_service_or_with_a_mesh_the_other(plain, full):
    for release, service, cluster_ip in ((plain, "model-server-headless", "None"), (full, "model-server", None)):
        port = release.flags("model-server")["grpc_port"]
        assert release.flags("gateway")["backends"] == [f"r-tokenport-{service}.ns.svc:{port}"]
        assert release.flags("gateway")["mesh"] == (release is full)
        assert release.spec("Service", service).get("clusterIP") == cluster_ip


def test_probes_and_scrapes_work_under_tls(full):
    flags, container = full.flags("model-server"), full.container("model-server")
    assert flags["tls_client_ca"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["grpc"]["port"] == flags["health_port"]
        assert full.container("gateway")[probe]["httpGet"]["scheme"] == "HTTPS"
    assert {port["name"]: port["containerPort"] for port in container["ports"]}["http-metrics"] == flags["metrics_port"]


def test_each_secret_reaches_only_the_tier_that_needs_it(plain, full):
    assert (full.flags("gateway")["api_key"], full.flags("gateway")["backend_key"]) == (("one", "two"), "inner")
    assert (full.flags("model-server")["api_key"], full.env("model-server")["HF_TOKEN"]) == (("inner",), "hf_x")
    assert "HF_TOKEN" not in full.env("gateway")
    assert not plain.flags("gateway")["api_key"]
    assert [each.flags("gateway")["api_key_file"] for each in (plain, full)] == [None, "/keys/keys.txt"]


def test_callers_keys_guard_the_model_servers_too(plain):
    one, other = (Release({"secrets": {"apiKeys": keys}}) for keys in (["one", "two"], "three"))
    (key,) = one.flags("model-server")["api_key"]
    assert key == one.flags("gateway")["backend_key"] not in ("one", "two", other.flags("gateway")["backend_key"])
    notes = [each.spec("Deployment", "model-server")["template"]["metadata"]["annotations"] for each in (one, other)]
    assert notes[0] != notes[1]
    assert not plain.flags("model-server")["api_key"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        *(({"secrets": {"apiKeys": keys}}, "a key that is empty") for keys in ("", [" "], ["one", None])),
        ({"gateway": {"keyFileSecret": "teams"}}, "Set secrets.backendKey"),
        ({"gateway": {"args": ["--api-key-file=/keys"]}}, "Set secrets.backendKey"),
    ],
)
def test_values_that_would_leave_a_tier_open_are_refused(values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Release(values)


@pytest.mark.parametrize(
    ("tier", "threads"),
    [
        ({}, 2),
        ({"resources": {"requests": {"cpu": "6500m"}}}, 6),
        ({"resources": {"requests": {"cpu": 0.5}}}, 1),
        ({"resources": {"limits": {"cpu": 8}}}, None),  # the server reads its limit
        ({"env": [{"name": "TOKENPORT_THREADS", "value": "5"}]}, 5),
    ],
)
def test_a_pod_with_no_cpu_limit_keeps_to_the_cores_that_it_asked_for(tier, threads):
    release = Release({"modelServer": tier})
    assert release.flags("model-server")["threads"] == threads
    assert len(release.env("model-server")) == len(release.container("model-server")["env"])


def test_a_shared_cache_is_given_to_the_servers_user(plain):
    (first,) = plain.pod("model-server")["initContainers"]
    assert f"chown {MODEL_SERVER['cpu'].user} " in first["command"][-1]
    assert first["volumeMounts"][0] in plain.container("model-server")["volumeMounts"]
    assert (first["securityContext"]["runAsUser"], first["securityContext"]["capabilities"]["add"]) == (0, ["CHOWN"])
    for cache in ({"chown": False}, {"accessMode": "ReadWriteOnce"}):
        assert "initContainers" not in Release({"modelServer": {"cache": cache}}).pod("model-server")


def test_a_gpu_replica_has_its_memory_and_cache_and_rolls_without_a_spare(full):
    container = full.container("model-server")
    assert container["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": 2}
    assert (container["image"].endswith("-gpu"), full.flags("model-server")["tensor_parallel"]) == (True, 2)
    assert full.spec("Deployment", "model-server")["strategy"]["rollingUpdate"]["maxSurge"] == 0
    volumes = {volume["name"]: volume for volume in full.pod("model-server")["volumes"]}
    at = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert at["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert full.get("PersistentVolumeClaim", at[MODEL_SERVER["gpu"].env["HOME"]]["persistentVolumeClaim"]["claimName"])


def test_a_long_name_a_fixed_size_and_existing_objects():
    tier = {"replicas": 3, "autoscaling": {"enabled": False}, "cache": {"existingClaim": "mine"}}
    objects = Release({"secrets": {"existing": "mine"}, "modelServer": tier}, "x" * 53).objects
    assert max(len(each["metadata"]["name"]) for each in objects) == 63
    assert not {each["kind"] for each in objects} & {"Secret", "PersistentVolumeClaim"}
    assert [each["spec"].get("replicas") for each in objects if each["kind"] == "Deployment"] == [None, 3]
