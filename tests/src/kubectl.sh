# shellcheck shell=bash
# What every script of the Kubernetes tests begins with.
export KUBECONFIG=$PWD/kubeconfig KUBECACHEDIR=$PWD/cache

# apply NAME: one of the Kubernetes suite's manifests.
apply() { kubectl apply -f "${REPO:?}/tests/tests/kubernetes/manifests/$1.yaml" >/dev/null; }

ready() { kubectl wait --for condition=Ready --timeout 280s "$@" >/dev/null; }

# field OBJECT PATH
field() { kubectl get "$1" -o "jsonpath={$2}{'\n'}"; }

await() { until "$@" &>/dev/null; do sleep 1; done; }

# shows PATTERN COMMAND...
shows() { [[ $("${@:2}") =~ $1 ]]; }

# from_kubelet PATH
from_kubelet() {
  curl -sf --cacert certificate --cert certificate --key key "https://127.0.0.1:$(field node/localhost .status.daemonEndpoints.kubeletEndpoint.Port)$1"
}

# inside POD CONTAINER SCRIPT
inside() { kubectl exec "$1" -c "$2" -- sh -ec "$3"; }

# deploy [LINE]: applies deploy/ as an operator would, with the lab's timeouts and that line of kustomization.
deploy() {
  rm -rf overlay && mkdir overlay && cp -r "$REPO/deploy" overlay
  cat "$REPO/deploy/installer/config.toml" "$REPO/hack/lib/lab-root/etc/smolder/config.toml" >overlay/config.toml
  cat >overlay/kustomization.yaml <<YAML
${1:-}
resources: [deploy]
configMapGenerator:
  - {name: smolder-config, namespace: smolder-system, behavior: replace, files: [config.toml]}
YAML
  kubectl apply -k overlay >/dev/null
  kubectl -n smolder-system rollout status daemonset/smolder-install >/dev/null
}
