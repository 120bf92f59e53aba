"""A real kube-apiserver and etcd on loopback. There is no kubelet, so no pod ever starts."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from support.programs import find_program
from support.redis_servers import free_port
from support.servers import eventually


class Cluster:
    def __init__(self, folder, url, token):
        authority = folder / "apiserver.crt"
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
            trust_env=False,
            timeout=60,
        )
        self.kubeconfig = folder / "kubeconfig"
        config = {
            "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": str(authority)}}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def create(self, path, resource, **options):
        response = self.http.post(path, json=resource, params={"fieldValidation": "Strict", **options})
        assert response.is_success, response.json()["message"]

    def restricted_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def define_kind(self, group, kind):
        """A stand-in for an operator's own definition. It takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: plural in self.http.get(f"/apis/{group}/v1").text)


@contextmanager
def running(command, log, **options):
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def api_server(folder):
    etcd_url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    key = folder / "accounts.key"
    subprocess.run(
        [find_program("openssl", "openssl"), "genrsa", "-out", key], check=True, capture_output=True
    )
    etcd = [
        find_program("etcd", "etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        "--unsafe-no-fsync",
    ]
    server = [
        find_program("kube-apiserver", "kubernetes-server"),
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens'}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer=https://127.0.0.1:{port}",
    ]
    log = folder / "apiserver.log"
    with ExitStack() as stack:
        stack.enter_context(running(etcd, folder / "etcd.log"))
        process = stack.enter_context(running(server, log))

        def wait_for(condition):
            eventually(lambda: process.poll() is not None or condition(), 180)
            assert process.poll() is None, log.read_text()[-2000:]

        wait_for((folder / "apiserver.key").exists)  # written after the certificate
        cluster = Cluster(folder, f"https://127.0.0.1:{port}", token)
        with cluster.http:
            wait_for(cluster.is_ready)
            yield cluster
