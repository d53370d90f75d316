"""A real etcd and kube-apiserver on loopback. No controller or kubelet runs beside them."""

import contextlib
import json
import secrets
import socket
import subprocess
import time

PROGRAMS = "etcd", "kube-apiserver", "kubectl", "openssl"
GIVE_UP_S = 120


class RefusedError(Exception):
    pass


class ApiServer:
    def __init__(self, kubeconfig, processes, log):
        self.kubeconfig = kubeconfig
        self._processes = processes
        self._log = log

    def kubectl(self, *arguments, manifests=()):
        flags = f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.kubeconfig.parent}/cache"
        stream = "\n".join(map(json.dumps, manifests))
        command = ["kubectl", *flags, *arguments]
        run = subprocess.run(command, input=stream, capture_output=True, text=True)
        if run.returncode:
            raise RefusedError(run.stderr)
        return run.stdout

    def wait_for(self, *arguments):
        """Until this kubectl command succeeds."""
        deadline = time.monotonic() + GIVE_UP_S
        while True:
            try:
                return self.kubectl(*arguments)
            except RefusedError:
                alive = all(process.poll() is None for process in self._processes)
                assert alive and time.monotonic() < deadline, self._log.read_text()[-4000:]
            time.sleep(0.3)

    def admit(self, manifests):
        """Validation and admission, with nothing stored. Returns the name of each object."""
        flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name"
        return self.kubectl("create", *flags, "--filename=-", manifests=manifests).split()


@contextlib.contextmanager
def running_api_server(folder):
    clients, peers, port = _free_ports(3)
    etcd, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "sa.key"], check=True)
    commands = [
        f"""etcd --data-dir=etcd --unsafe-no-fsync
        --listen-client-urls={etcd} --advertise-client-urls={etcd}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}""",
        f"""kube-apiserver --etcd-servers={etcd} --cert-dir=certs --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=https://localhost
        --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
        --token-auth-file=tokens.csv --authorization-mode=RBAC
        --disable-admission-plugins=ServiceAccount""",
    ]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        processes = []
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        server = ApiServer(_write_kubeconfig(folder, port, token), processes, folder / "log")
        server.wait_for("get", "--raw=/readyz")
        yield server


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _write_kubeconfig(folder, port, token):
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "certs/apiserver.crt"),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [
            {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "baton"}}
        ],
        "current-context": "test",
    }
    path = folder / "kubeconfig"
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path
