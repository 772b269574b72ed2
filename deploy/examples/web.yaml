# A web server that sleeps after 15 idle seconds, stays Ready, and wakes on a request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 1
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        smolder.standby.after: 15s
    spec:
      runtimeClassName: smolder
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: busybox:1.37
          command: [sh, -c, "echo hello > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
          ports:
            - containerPort: 8080
          readinessProbe:
            httpGet: {port: 8080}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m}
            limits: {cpu: "1", memory: 128Mi}
