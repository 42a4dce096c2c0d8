"""The manifests, against Kubernetes' own schemas, and their commands against brigand. No cluster is run."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from conftest import cli

MANIFESTS = sorted(Path(__file__).parents[1].glob("deploy/kubernetes/*.yaml"))
FOUND = [found for path in MANIFESTS for found in yaml.safe_load_all(path.read_text())]
# Of two of a kind, this has the server's.
RESOURCES = {found["kind"]: found for found in FOUND}
WORKLOADS = [found["spec"] for found in FOUND if "template" in found["spec"]]
VERSIONS = ("1.31", "1.37")


def pod_of(kind):
    return RESOURCES[kind]["spec"]["template"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("resource", FOUND, ids=lambda found: f"{found['kind']} {found['metadata']['name']}")
def test_each_resource_fits_the_schema(resource, version):
    assert kubernetes_validate.validate(resource, version, strict=True).startswith(version)


def test_the_schema_check_notices_a_misspelt_key():
    job = RESOURCES["Job"]
    with pytest.raises(kubernetes_validate.ValidationError, match="paralelism"):
        kubernetes_validate.validate(job | {"spec": job["spec"] | {"paralelism": 4}}, VERSIONS[-1], strict=True)


def test_the_advertised_address_leads_to_the_server_and_to_no_agent():
    service = RESOURCES["Service"]
    [port], [server] = service["spec"]["ports"], pod_of("StatefulSet")["spec"]["containers"]
    assert f"--advertise={service['metadata']['name']}:{port['port']}" in server["args"]
    [target] = [each["containerPort"] for each in server["ports"] if each["name"] == port["targetPort"]]
    assert f"--listen=0.0.0.0:{target}" in server["args"]
    assert service["spec"]["clusterIP"] == "None"
    selector = service["spec"]["selector"].items()
    assert selector <= pod_of("StatefulSet")["metadata"]["labels"].items()
    assert not selector <= pod_of("Job")["metadata"]["labels"].items()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_what_is_stored_outlasts_the_pod(workload):
    [container] = workload["template"]["spec"]["containers"]
    claims = [claim["metadata"]["name"] for claim in workload.get("volumeClaimTemplates", ())]
    lasting = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in claims]
    folders = [Path(word.partition("=")[2]) for word in container["args"] if word.startswith(("--data=", "--state="))]
    assert all(any(map(folder.is_relative_to, lasting)) for folder in folders)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_brigand_knows_every_option(workload):
    [container] = workload["template"]["spec"]["containers"]
    assert f"Usage: brigand {container['args'][0]}" in cli(*container["args"], "--help").stdout
