apiVersion: v1
kind: Pod
metadata: {name: meshed}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers: [{name: c, image: "busybox:1.37", command: [sleep, infinity]}]
