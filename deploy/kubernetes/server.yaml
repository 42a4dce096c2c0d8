# The server, with its data on a volume. docs/clusters.md has the steps.
apiVersion: v1
kind: Service
metadata:
  name: brigand
spec:
  # Headless, so the name leads straight to the pod, also from inside it, where a cluster IP needs hairpin mode.
  clusterIP: None
  selector: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: server}
  # There is no other server to turn to, and one that is not ready, as on a full disk, can still say why.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: brigand
spec:
  serviceName: brigand
  # A second would be a separate server, with experiments and secrets of its own.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # By default each start would make every file, the secrets too, readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: brigand:0.2.0
          args:
            - server
            - --data=/data
            - --listen=0.0.0.0:7070
            - --advertise=brigand:7070
            # On loopback, where only `kubectl port-forward` reaches it.
            - --pages=127.0.0.1:7071
          env:
            # For commands run with `kubectl exec`, so that the admin's URL need never leave the volume.
            - {name: BRIGAND_SERVER, value: /data/admin.url}
          ports:
            - {name: grpc, containerPort: 7070}
          # Kubelet's own gRPC probe speaks no TLS in most versions.
          readinessProbe:
            exec: {command: [python, /opt/brigand/health.py, /data]}
            timeoutSeconds: 10
          # Not the health check: a restart does not cure a full disk.
          livenessProbe:
            tcpSocket: {port: grpc}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
