apiVersion: v1
kind: Pod
metadata:
  name: NAME
  annotations: {ANNOTATION}
spec:
  runtimeClassName: smolder
  terminationGracePeriodSeconds: 0
  automountServiceAccountToken: false
  containers:
    - name: web
      image: busybox:1.37
      command: [sh, -c, 'cd /dev/shm; cp /proc/sys/kernel/random/uuid index.html; exec httpd -f -p 80']
      volumeMounts: [{name: work, mountPath: /work}]
  volumes: [{name: work, emptyDir: {}}]
