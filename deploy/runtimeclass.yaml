apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: smolder
handler: smolder
# What a pod takes beyond its containers. docs/performance.md has the measurement.
overhead:
  podFixed:
    memory: 128Mi
scheduling:
  nodeSelector:
    smolder: enabled
