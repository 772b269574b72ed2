apiVersion: v1
kind: Pod
metadata:
  name: confined
  annotations: {smolder.profile: agent}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: c
      image: busybox:1.37
      command: [httpd, -f]
      readinessProbe: {httpGet: {path: /etc/group, port: 80}, timeoutSeconds: 20}
