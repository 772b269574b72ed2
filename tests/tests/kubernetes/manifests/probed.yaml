# This pod is nearly always in the middle of answering a probe.
apiVersion: v1
kind: Pod
metadata:
  name: probed
  annotations:
    smolder.standby.after: 1h
    # The probe's `sleep` is a timer, which must not be what wakes the pod.
    smolder.standby.timers: never
spec:
  runtimeClassName: smolder
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: busybox:1.37
      command:
        - sh
        - -c
        - >-
          mkdir -p /site/cgi-bin; printf '#!/bin/sh\nsleep 1; echo\n' > /site/cgi-bin/health;
          chmod +x /site/cgi-bin/health; exec httpd -f -p 80 -h /site
      readinessProbe:
        httpGet: {port: 80, path: /cgi-bin/health}
        periodSeconds: 1
        timeoutSeconds: 9
