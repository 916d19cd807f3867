"""What can be checked of deploy/ without a container engine or a cluster."""

import json
import os
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from kubernetes_validate.utils import ValidationError, latest_version

from tests.support.showcase import needed

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"


def compose(secrets):
    command = [needed("docker-compose"), "-f", DEPLOY / "compose.yaml", "--env-file", secrets]
    words, bare = [*command, "config", "--format", "json"], {"PATH": os.environ["PATH"]}
    return subprocess.run(words, capture_output=True, text=True, env=bare)


def test_compose_is_valid_with_new_secrets_and_refused_without_any_one(tmp_path):
    file = tmp_path / "secrets"
    subprocess.run([DEPLOY / "new-secrets", file], check=True)
    lines = file.read_text().splitlines()
    subprocess.run([DEPLOY / "new-secrets", file], check=True)
    assert (file.read_text().splitlines(), file.stat().st_mode & 0o777) == (lines, 0o600)
    assert len({line.partition("=")[2] for line in lines}) == len(lines)

    services = json.loads(compose(file).stdout)["services"]
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }
    mounts = [each for service in services.values() for each in service.get("volumes", ())]
    assert all(Path(each["source"]).is_dir() for each in mounts if each["type"] == "bind")
    provisioning = "".join(f.read_text() for f in DEPLOY.glob("grafana/provisioning/*/*"))
    assert set(re.findall(r"\$(\w+)", provisioning)) <= set(services["grafana"]["environment"])

    for line in lines:
        file.write_text("\n".join(set(lines) - {line}))
        assert "run deploy/new-secrets" in compose(file).stderr


def test_the_manifests_fit_the_schemas_of_kubernetes():
    found = [doc for f in DEPLOY.glob("kubernetes/*") for doc in yaml.safe_load_all(f.read_text())]
    [ray] = [each["spec"] for each in found if each["kind"] == "RayCluster"]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"])
    ]
    for each in (*pods, *(each for each in found if each["kind"] != "RayCluster")):
        kubernetes_validate.validate(each, latest_version(), strict=True)
    with pytest.raises(ValidationError):
        kubernetes_validate.validate(pods[0] | {"spek": {}}, latest_version(), strict=True)
    assert f"\nray=={ray['rayVersion']}\n" in (ROOT / "requirements/pins.txt").read_text()


def test_the_container_that_kuberay_injects_gets_rays_token():
    """It copies the Ray container's `env` but not its `envFrom`, and waits until it is let in."""
    ray = yaml.safe_load((DEPLOY / "kubernetes/raycluster.yaml").read_text())["spec"]
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        copied = {each["name"]: each for each in group["template"]["spec"]["containers"][0]["env"]}
        assert copied["RAY_AUTH_MODE"]["value"] == "token"
        secret = copied["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"]
        made = f"secret generic {secret['name']} --from-env-file <(grep {secret['key']} "
        assert made in (ROOT / "docs/reference/deploying.md").read_text()
