"""A real Kubernetes API server with its etcd and controllers, on the loopback of a private network."""

import json
import os
import secrets
from pathlib import Path

from sandbox import run, wait_for

PROGRAMS = Path(os.environ["TL_KUBERNETES"])
SERVER = "https://127.0.0.1:6443"


class ControlPlane:
    def __init__(self, sandbox, network):
        self._host = network.switch
        self._folder = folder = sandbox.new_folder(0o700)
        key, certificate, token = folder / "key.pem", folder / "certificate.pem", secrets.token_hex(16)
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": SERVER, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "tlcoord"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

        def start(program, **flags):
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            sandbox.start(program, *self._host, PROGRAMS / program, *words, env={"PATH": os.environ["PATH"]})

        etcd = "http://127.0.0.1:2379"
        start("etcd", data_dir=folder / "etcd", listen_client_urls=etcd, advertise_client_urls=etcd)
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="10.77.0.1",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            service_account_issuer=SERVER,
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.77.1.0/24",
            disable_admission_plugins="TaintNodesByCondition",  # no kubelet will report these nodes ready
        )
        wait_for("the API server", lambda: self.kubectl("get", "--raw", "/readyz", status=None) == "ok")
        start(
            "kube-controller-manager",
            kubeconfig=folder / "kubeconfig",
            controllers="daemonset,deployment,replicaset,serviceaccount",
            leader_elect="false",
            secure_port=0,
        )

    def kubectl(self, *arguments, **options):
        own = ["--kubeconfig", self._folder / "kubeconfig", "--cache-dir", self._folder / "cache"]
        environment = {"PATH": os.environ["PATH"]}
        return run(*self._host, PROGRAMS / "kubectl", *own, *arguments, env=environment, **options)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", "--output=json", *arguments))
        return found.get("items", found)

    def add_node(self, name, labels, taints=()):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "--filename=-", input=json.dumps(node | {"spec": {"taints": taints}}))
