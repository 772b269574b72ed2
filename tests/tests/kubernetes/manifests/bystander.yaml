apiVersion: v1
kind: Pod
metadata: {name: bystander}
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - {name: idle, image: "busybox:1.37", command: [sleep, infinity]}
