# A Sandbox of kubernetes-sigs/agent-sandbox that keeps its memory while it is suspended. docs/resume.md has the commands.
apiVersion: agents.x-k8s.io/v1beta1
kind: Sandbox
metadata:
  name: agent
spec:
  podTemplate:
    metadata:
      annotations:
        # The controller gives each pod its Sandbox's name.
        smolder.resume: $(POD_NAME)
    spec:
      runtimeClassName: smolder
      containers:
        - name: agent
          image: busybox:1.37
          # The number exists only in the shell's memory.
          command: [sh, -c, "while sleep 1; do n=$((n + 1)); echo $n; done"]
          resources:
            limits: {memory: 128Mi}
