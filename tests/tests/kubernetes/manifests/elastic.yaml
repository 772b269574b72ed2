apiVersion: v1
kind: Pod
metadata:
  name: elastic
  annotations: {smolder.memory.max: 1Gi}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: c
      image: busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      resources: {requests: {memory: 16Mi}, limits: {memory: 256Mi}}
