"""Every overlay, against a real API server on loopback. No pod runs.

KEDA's and the Gateway API's objects are held to their schemas if KEDA_CRDS and GATEWAY_CRDS name files with their
CustomResourceDefinitions.
"""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from ipaddress import ip_address, ip_network

import pytest
import yaml

from tests.deployment.tools import PROGRAMS, ROOT, attempt, run
from tests.support.servers import TUNEYARD, free_port, wait_until
from tuneyard import __version__

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())
EXTENSIONS = {
    "KEDA_CRDS": ("keda.sh", "v1alpha1", ["ScaledObject", "TriggerAuthentication"]),
    "GATEWAY_CRDS": ("gateway.networking.k8s.io", "v1", ["Gateway", "HTTPRoute"]),
}


def any_shape(group, version, kind):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token, port = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16), free_port()
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "signing.key", "2048")
    servers = {
        "etcd": {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer},
        "kube-apiserver": {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": "tokens.csv",
            "service-account-issuer": "check",
            "service-account-key-file": "signing.key",
            "service-account-signing-key-file": "signing.key",
            "service-cluster-ip-range": "10.0.0.0/24",
        },
    }
    command = [PROGRAMS / "kubectl", f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    command += [f"--certificate-authority={folder}/apiserver.crt", "--kubeconfig=/dev/null", f"--cache-dir={folder}"]
    with ExitStack() as cleanup:
        for name, options in servers.items():
            log = cleanup.enter_context((folder / f"{name}.log").open("wb"))
            words = [PROGRAMS / name, *(f"--{option}={value}" for option, value in options.items())]
            cleanup.callback(cleanup.enter_context(subprocess.Popen(words, cwd=folder, stderr=log)).kill)
        wait_until(lambda: attempt(*command, "get", "--raw=/readyz").returncode == 0)

        for variable, (group, version, kinds) in EXTENSIONS.items():
            if definitions := os.environ.get(variable):
                run(*command, "create", "-f", definitions)
            else:
                for kind in kinds:
                    run(*command, "create", "-f", "-", input=json.dumps(any_shape(group, version, kind)))
        every_kind = ",".join(f"{kind.lower()}s" for *_, kinds in EXTENSIONS.values() for kind in kinds)
        wait_until(lambda: attempt(*command, "get", every_kind).returncode == 0)
        # As docs/deployment.md has it.
        run(*command, "apply", "-f", ROOT / "k8s/namespace.yaml")
        run(*command, "create", "-n", "tuneyard", "-f", "-", input=run(*TUNEYARD, "secrets", "--kubernetes"))
        yield command


def try_out(kubectl, overlay):
    return attempt(*kubectl, "apply", "-k", overlay, "--dry-run=server", "--validate=strict", "--warnings-as-errors")


def render(overlay):
    documents = yaml.safe_load_all(run(PROGRAMS / "kubectl", "kustomize", overlay))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


@pytest.fixture(scope="module", params=OVERLAYS)
def objects(request):
    return render(ROOT / "k8s/overlays" / request.param)


def pods(objects):
    return {name: each["spec"]["template"] for (_, name), each in objects.items() if "template" in each.get("spec", {})}


def edited(folder, path, old, new):
    copy = shutil.copytree(ROOT / "k8s", folder / "k8s")
    text = (copy / path).read_text()
    assert old in text
    (copy / path).write_text(text.replace(old, new))
    return copy / "overlays/gpu"


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_server_takes_it_without_a_warning(kubectl, overlay):
    done = try_out(kubectl, ROOT / "k8s/overlays" / overlay)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_server_takes_vllm_without_a_warning(kubectl):
    done = try_out(kubectl, ROOT / "k8s/vllm")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("path", "old", "new", "complaint"),
    [
        ("base/worker/worker.yaml", "runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("base/redis.yaml", "livenessProbe", "livenesProbe", "unknown field"),
        ("base/api.yaml", "{name: tmp, mountPath", "{name: temp, mountPath", "Not found"),
        ("overlays/gpu/worker.yaml", 'gpu: "1"', 'gpu: "0.5"', "must be an integer"),
        pytest.param(
            *("overlays/gpu/scaling.yaml", "cooldownPeriod", "coolDownPeriod", "unknown field"),
            marks=pytest.mark.skipif("KEDA_CRDS" not in os.environ, reason="KEDA's schema is not given in KEDA_CRDS"),
        ),
    ],
)
def test_the_server_would_catch_a_fault(kubectl, tmp_path, path, old, new, complaint):
    done = try_out(kubectl, edited(tmp_path, path, old, new))
    assert (done.returncode != 0, complaint in done.stderr) == (True, True), done.stderr


def test_what_is_named_exists(kubectl, objects):
    """The server does not look: a pod would only fail to start."""
    secret = json.loads(run(*kubectl, "get", "secret", "tuneyard-secrets", "-n", "tuneyard", "-o", "json"))
    for name, pod in pods(objects).items():
        (container,) = pod["spec"]["containers"]
        for reference in filter(None, (each.get("valueFrom", {}).get("secretKeyRef") for each in container["env"])):
            assert (reference["name"], reference["key"] in secret["data"]) == ("tuneyard-secrets", True)
        for source in container.get("envFrom", ()):
            if "configMapRef" in source:
                assert ("ConfigMap", source["configMapRef"]["name"]) in objects
            else:  # Only the API has the admin key.
                assert source["secretRef"].get("optional") or (name, source["secretRef"]["name"]) == (
                    "api",
                    "tuneyard-secrets",
                )
        for claim in filter(None, (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))):
            assert ("PersistentVolumeClaim", claim["claimName"]) in objects
        assert name == "redis" or container["image"].endswith(f":{__version__}")
    assert not [kind for kind, _ in objects if kind == "Secret"]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def is_among(peer, entry):
    """A peer is a pod's labels, or an address outside the cluster."""
    if isinstance(peer, str):
        return "ipBlock" in entry and ip_address(peer) in ip_network(entry["ipBlock"]["cidr"])
    return "podSelector" in entry and selects(entry["podSelector"], peer)


def allows(objects, direction, own, peer, port):
    """Kubernetes' rule, for TCP: a pod that no policy selects is open, and else any one rule is enough."""
    policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    applying = [each for each in policies if direction in each["policyTypes"] and selects(each["podSelector"], own)]
    side = "from" if direction == "Ingress" else "to"
    return not applying or any(
        (side not in rule or any(is_among(peer, each) for each in rule[side]))
        and (
            "ports" not in rule
            or any((each["port"], each.get("protocol", "TCP")) == (port, "TCP") for each in rule["ports"])
        )
        for policy in applying
        for rule in policy.get(direction.lower(), ())
    )


def test_the_policies_let_ranks_meet_and_little_else(objects):
    ours = {name: pod["metadata"]["labels"] for name, pod in pods(objects).items()}
    labels, ports = ours | {"stranger": {}}, (53, 80, 443, 6379, 8000, 45678)
    open_ = {
        (source, target, port)
        for source in labels
        for target in labels
        for port in ports
        if {source, target} != {"stranger"}
        and allows(objects, "Egress", labels[source], labels[target], port)
        and allows(objects, "Ingress", labels[target], labels[source], port)
    }
    clients = set(ours) - {"redis"}
    assert open_ == {
        ("stranger", "api", 8000),
        *(("worker", "worker", port) for port in ports),
        *((name, "redis", 6379) for name in clients),
        *((name, "stranger", port) for name in clients for port in (53, 443)),
    }


def test_plain_http_is_open_to_the_pod_identity_agent_alone(objects):
    """Of the manifests only: nothing is contacted."""
    agent = ["169.254.170.23", "fd00:ec2::23"]
    neighbours = [str(ip_address(each) + offset) for each in agent for offset in (-1, 1)]
    for name, pod in pods(objects).items():
        labels = pod["metadata"]["labels"]
        reached = [each for each in agent + neighbours if allows(objects, "Egress", labels, each, 80)]
        assert reached == ([] if name == "redis" else agent)


def test_a_gateway_takes_the_place_of_the_ingress(kubectl, tmp_path):
    line = "- ../../components/gateway"
    overlay = edited(tmp_path, "overlays/gpu/kustomization.yaml", f"# {line}", line).with_name("s3")
    done, objects = try_out(kubectl, overlay), render(overlay)
    assert (done.returncode, done.stderr, ("Ingress", "api") in objects) == (0, "", False)
    route = objects["HTTPRoute", "api"]["spec"]
    (parent,), (rule,) = route["parentRefs"], route["rules"]
    (listener,), (backend,) = objects["Gateway", parent["name"]]["spec"]["listeners"], rule["backendRefs"]
    assert (listener["name"], listener["protocol"]) == (parent["sectionName"], "HTTPS")
    assert [listener["hostname"]] == route["hostnames"]
    assert [each["port"] for each in objects["Service", backend["name"]]["spec"]["ports"]] == [backend["port"]]
    assert rule["timeouts"] == {"request": "0s"}


def test_the_ingress_has_its_host_from_one_line(tmp_path):
    overlay = edited(tmp_path, "overlays/gpu/kustomization.yaml", "tuneyard.example.com", "tune.example.org")
    ingress = render(overlay)["Ingress", "api"]["spec"]
    assert [ingress["rules"][0]["host"]] == ingress["tls"][0]["hosts"] == ["tune.example.org"]


def test_each_selector_finds_its_own_pods_alone(objects):
    for (kind, name), each in objects.items():
        if selector := each.get("spec", {}).get("selector"):
            selector = {"matchLabels": selector} if kind == "Service" else selector
            assert [found for found, pod in pods(objects).items() if selects(selector, pod["metadata"]["labels"])] == [
                name
            ]


def test_a_removed_worker_has_time_for_its_checkpoint(objects):
    (settings,) = (each["data"] for (kind, _), each in objects.items() if kind == "ConfigMap")
    grace = pods(objects)["worker"]["spec"]["terminationGracePeriodSeconds"]
    assert grace >= 2 * int(settings["TUNEYARD_STOP_GRACE_SECONDS"])


def test_the_components_reach_the_gpu_workers_alone(kubectl, tmp_path):
    overlay = edited(tmp_path, "overlays/gpu/kustomization.yaml", "# - ../../components", "- ../../components")
    assert try_out(kubectl, overlay).stderr == ""
    specs = {name: pod["spec"] for name, pod in pods(render(overlay)).items()}
    assert {name: spec["runtimeClassName"] for name, spec in specs.items() if "runtimeClassName" in spec} == {
        "worker": "nvidia"
    }
    assert [name for name, spec in specs.items() if "rdma/" in str(spec)] == ["worker"]
    assert specs["worker"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_each_pod_compiles_on_its_own_disk(objects):
    spec = pods(objects)["worker"]["spec"]
    (container,) = spec["containers"]
    (folder,) = (each["value"] for each in container["env"] if each["name"] == "TUNEYARD_COMPILE_CACHE")
    (mount,) = (each["name"] for each in container["volumeMounts"] if folder.startswith(f"{each['mountPath']}/"))
    assert {"name": mount, "emptyDir": {}} in spec["volumes"]


def test_the_autoscaler_learns_the_size_of_a_worker(tmp_path):
    objects = render(edited(tmp_path, "overlays/gpu/worker.yaml", 'gpu: "1"', 'gpu: "8"'))
    (trigger,) = objects["ScaledObject", "worker"]["spec"]["triggers"]
    assert trigger["metadata"]["url"].endswith("/workers/wanted?gpus_per_worker=8")
    limits = {name: pod["spec"]["containers"][0]["resources"]["limits"] for name, pod in pods(objects).items()}
    assert [name for name in limits if "nvidia.com/gpu" in limits[name]] == ["worker"]
