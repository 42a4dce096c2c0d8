# The agents of one experiment. docs/clusters.md has the steps, and makes the Secret.
apiVersion: batch/v1
kind: Job
metadata:
  name: brigand-agents
spec:
  # The experiment's --agents. With no `completions`, failed pods are replaced until one sees the experiment end.
  parallelism: 4
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # An evicted agent is no fault of the Job's.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Status 2 is bad input, such as a reward function that cannot be loaded, which no retry mends.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: agent}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: brigand:0.2.0
          # For real rewards, add --reward-fn=module:function and use an image that holds the module.
          args: [agent, demo]
          env:
            # A file, which agents read again when they reconnect, so a replaced secret reaches them.
            - {name: BRIGAND_SERVER, value: /join/agent.url}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: join, mountPath: /join, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: join
          secret: {secretName: brigand-agent, defaultMode: 0440}
        - {name: tmp, emptyDir: {}}
