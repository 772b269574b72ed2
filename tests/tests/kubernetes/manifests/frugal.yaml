apiVersion: v1
kind: Pod
metadata: {name: frugal}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: c
      image: busybox:1.37
      command: [sh, -c, "head -c 2000000 /dev/zero > /f; sleep infinity"]
      resources: {limits: {ephemeral-storage: 4Mi}}
