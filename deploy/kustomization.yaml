apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - runtimeclass.yaml
  - installer/daemonsets.yaml
# The ConfigMap's name includes a hash of its content, so a change to the file rolls out to the nodes.
configMapGenerator:
  - name: smolder-config
    namespace: smolder-system
    files:
      - installer/config.toml
images:
  - name: smolder-installer
    newName: localhost/smolder-installer
    newTag: 0.1.0
