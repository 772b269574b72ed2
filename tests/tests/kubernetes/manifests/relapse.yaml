# The web server does not listen after a restart, and the pod is in standby before the restarted container's first probe.
apiVersion: v1
kind: Pod
metadata:
  name: relapse
  annotations: {smolder.standby.after: 3s, smolder.standby.cpu: 50%}
spec:
  runtimeClassName: smolder
  terminationGracePeriodSeconds: 0
  automountServiceAccountToken: false
  initContainers:
    - name: sidecar
      image: busybox:1.37
      restartPolicy: Always
      command: [sleep, infinity]
      volumeMounts: [{name: work, mountPath: /work}]
  containers:
    - name: web
      image: busybox:1.37
      command: [sh, -c, 'test -e /work/broken && sleep infinity; httpd -f -p 80; exit 1']
      readinessProbe:
        tcpSocket: {port: 80}
        initialDelaySeconds: 15
        periodSeconds: 10
        timeoutSeconds: 9
      volumeMounts: [{name: work, mountPath: /work}]
  volumes: [{name: work, emptyDir: {}}]
