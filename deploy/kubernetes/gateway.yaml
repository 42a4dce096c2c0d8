# Two gateways, for services in any language. docs/clusters.md has the steps, and makes both Secrets.
apiVersion: v1
kind: Service
metadata:
  name: brigand-gateway
spec:
  selector: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: gateway}
  ports:
    - {name: https, port: 7073, targetPort: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: brigand-gateway
spec:
  serviceName: brigand-gateway
  podManagementPolicy: Parallel
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: brigand, app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: brigand:0.2.0
          args:
            - gateway
            - --server=/join/agent.url
            - --listen=0.0.0.0:7073
            - --certificate=/tls/tls.crt
            - --key=/tls/tls.key
            - --state=/state/gateway
          ports:
            - {name: https, containerPort: 7073}
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 250m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: join, mountPath: /join, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: join
          secret: {secretName: brigand-agent, defaultMode: 0440}
        - name: tls
          secret: {secretName: brigand-gateway-tls, defaultMode: 0440}
        - {name: tmp, emptyDir: {}}
  # The rewards that a gateway could not send must outlast its pod.
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
