"""The `compose` and `kubernetes` exports, on vLLM's own image."""

import math
import re
from pathlib import PurePosixPath
from typing import Any

from tuner.config.secrets import referenced_name
from tuner.output.exports import warmup
from tuner.output.exports.deployment import PORT, Deployment
from tuner.output.exports.yaml_text import dump

_LOCAL_URL = f"http://127.0.0.1:{PORT}"
_SHARED_MEMORY_GIB = 4  # for each GPU: vLLM's processes talk through /dev/shm, and the default is 64 MiB
_PROBE_PERIOD_S = 10
_CACHE = "/cache"


def compose(deployment: Deployment) -> str:
    environment = {
        name: f"${{{source}:?set {source} first}}" if (source := referenced_name(value)) else _literal(value)
        for name, value in deployment.variables.items()
    }
    volumes: list[Any] = ["cache:/root/.cache"]
    if deployment.model_is_folder:
        source, target = _literal(deployment.model), _literal(_mount_path(deployment))
        volumes.append({"type": "bind", "source": source, "target": target, "read_only": True})
    health = (
        f"import urllib.request as web; web.build_opener(web.ProxyHandler({{}})).open('{_LOCAL_URL}/health')"
    )
    gpus = {"driver": "nvidia", "count": deployment.gpu_count, "capabilities": ["gpu"]}
    server = {
        "image": _image(deployment),
        "entrypoint": ["vllm", "serve"],
        "command": _arguments(deployment),
        **({"environment": environment} if environment else {}),
        "ports": [f"{PORT}:{PORT}"],
        "shm_size": f"{_shared_memory_gib(deployment)}gb",
        "volumes": volumes,
        **({"deploy": {"resources": {"reservations": {"devices": [gpus]}}}} if deployment.gpu_count else {}),
        "healthcheck": {
            "test": ["CMD", "python3", "-c", health],
            "interval": f"{_PROBE_PERIOD_S}s",
            "timeout": "5s",
            "retries": 3,
            "start_period": f"{deployment.startup_timeout_s}s",
        },
        "restart": "unless-stopped",
    }
    services = {"vllm": server}
    usage = ["Start it with: docker compose --file FILE up --detach"]
    if deployment.warmup:
        key = {name: value for name, value in environment.items() if name == "VLLM_API_KEY"}
        services["warm-up"] = {
            "image": _image(deployment),
            "entrypoint": warmup.command(deployment, f"http://vllm:{PORT}", deployment.startup_timeout_s),
            **({"environment": key} if key else {}),
            "depends_on": {"vllm": {"condition": "service_healthy"}},
            "restart": "no",
        }
        usage.append("Send traffic once the warm-up service has completed.")
    head = deployment.comments(*usage, *warmup.notice(deployment))
    return head + dump({"services": services, "volumes": {"cache": {}}})


def kubernetes(deployment: Deployment) -> str:
    """A Deployment and a Service that pass OpenShift's restricted policy: any user id, no privileges."""
    name = deployment.slug
    labels = {"app.kubernetes.io/name": "vllm", "app.kubernetes.io/instance": name}
    annotations = {
        "vllm-config-tuner/experiment": deployment.experiment.config.name,
        "vllm-config-tuner/id": deployment.experiment.manifest.id,
        "vllm-config-tuner/summary": " ".join([deployment.summary, *deployment.warnings]),
    }
    volumes: list[dict[str, Any]] = [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{_shared_memory_gib(deployment)}Gi"}},
        {"name": "cache", "emptyDir": {}},
    ]
    usage = ["Start it with: kubectl apply --filename FILE"]
    if deployment.model_is_folder:
        volumes.append({"name": "model", "persistentVolumeClaim": {"claimName": f"{name}-model"}})
        usage.append(f"First copy the files of the model to the top of a volume claimed as {name}-model.")
    if sources := dict.fromkeys(filter(None, map(referenced_name, deployment.variables.values()))):
        literals = " ".join(f'--from-literal={source}="${source}"' for source in sources)
        usage.append(f"First run: kubectl create secret generic {name} {literals}")
    pod = {
        # A Service named `vllm...` would otherwise set VLLM_* variables, which vLLM reads as its own.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [_container(deployment)],
        "volumes": volumes,
    }
    if deployment.gpu_count:
        pod["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    workload = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": {
            "replicas": 1,
            # The default rollout starts a new pod first, and waits for ever where no GPU is spare.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
            "progressDeadlineSeconds": deployment.startup_timeout_s + 600,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "labels": labels},
        "spec": {"selector": labels, "ports": [{"name": "http", "port": PORT, "targetPort": "http"}]},
    }
    return deployment.comments(*usage, *warmup.notice(deployment)) + dump(workload, service)


def _container(deployment: Deployment) -> dict[str, Any]:
    # An arbitrary user id has no home and no entry in /etc/passwd, and torch asks for both.
    variables = {"HOME": _CACHE, "USER": "vllm"} | deployment.variables
    env = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": deployment.slug, "key": source}}}
        if (source := referenced_name(value))
        else {"name": name, "value": _literal(value)}
        for name, value in variables.items()
    ]
    mounts: list[dict[str, Any]] = [
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "cache", "mountPath": _CACHE},
    ]
    if deployment.model_is_folder:
        mounts.append({"name": "model", "mountPath": _mount_path(deployment), "readOnly": True})
    health: dict[str, Any] = {"httpGet": {"path": "/health", "port": "http"}, "timeoutSeconds": 5}
    # A pod gets no traffic until its start-up probe passes, so the warm-up is that probe.
    started = (
        {"exec": {"command": warmup.command(deployment, _LOCAL_URL, 0)}, "timeoutSeconds": 300}
        if deployment.warmup
        else health
    )
    attempts = math.ceil(deployment.startup_timeout_s / _PROBE_PERIOD_S)
    return {
        "name": "vllm",
        "image": _image(deployment),
        "command": ["vllm", "serve"],
        "args": _arguments(deployment),
        "env": env,
        "ports": [{"name": "http", "containerPort": PORT}],
        **(
            {"resources": {"limits": {"nvidia.com/gpu": deployment.gpu_count}}}
            if deployment.gpu_count
            else {}
        ),
        "volumeMounts": mounts,
        "startupProbe": started | {"periodSeconds": _PROBE_PERIOD_S, "failureThreshold": attempts},
        "readinessProbe": health | {"periodSeconds": _PROBE_PERIOD_S, "failureThreshold": 3},
        "livenessProbe": health | {"periodSeconds": _PROBE_PERIOD_S, "failureThreshold": 12},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def _image(deployment: Deployment) -> str:
    """vLLM's image of the release measured. A local suffix such as `+cu128` is not part of a tag."""
    release = re.sub(r"[^\w.-]", "-", deployment.vllm_version.partition("+")[0], flags=re.ASCII)
    return f"docker.io/vllm/vllm-openai{'' if deployment.gpu_count else '-cpu'}:v{release}"


def _mount_path(deployment: Deployment) -> str:
    """A folder keeps its path, which is also the name that clients ask for."""
    folder = PurePosixPath(deployment.model)
    return deployment.model if folder.is_absolute() else f"/models/{folder.name or 'model'}"


def _arguments(deployment: Deployment) -> list[str]:
    _, _, model, *flags = deployment.argv
    model = _mount_path(deployment) if deployment.model_is_folder else model
    return [_literal(word) for word in (model, *flags, "--host", "0.0.0.0", "--port", str(PORT))]


def _shared_memory_gib(deployment: Deployment) -> int:
    return _SHARED_MEMORY_GIB * max(1, deployment.gpu_count)


def _literal(text: str) -> str:
    """Compose expands `$NAME` and Kubernetes `$(NAME)`. Both read `$$` as one `$`."""
    return text.replace("$", "$$")
