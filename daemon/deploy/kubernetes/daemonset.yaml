# Needs the image from ../Dockerfile and the Secret `opprofd`. See docs/guide/cluster.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: opprofd
data:
  rules.json: |
    {"rules": [{"name": "gpu-jobs", "gpu": true, "settings": {"never_pause": true}}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: opprofd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: opprofd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opprofd}
    spec:
      hostPID: true  # the jobs are in other pods
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: opprofd
          image: opprofd:latest
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7878
            - --metrics=0.0.0.0:7879
            - --host-name=$(NODE_NAME)
            - --state-dir=/var/lib/opprofd
            - --rules=/etc/opprofd-rules/rules.json
            - --tls-cert=/etc/opprofd/server.crt
            - --tls-key=/etc/opprofd/server.key
            - --token-file=/etc/opprofd/control.token
            - --read-token-file=/etc/opprofd/read.token
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: grpc, containerPort: 7878, hostPort: 7878}
            - {name: metrics, containerPort: 7879}
          readinessProbe:
            tcpSocket: {port: grpc}  # the health service needs a token, which a probe cannot send
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 4Gi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_READ_SEARCH, PERFMON]
            seccompProfile: {type: RuntimeDefault}
            # The default profile forbids reading processes that run under another. Kubernetes 1.30 on.
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: credentials, mountPath: /etc/opprofd, readOnly: true}
            - {name: rules, mountPath: /etc/opprofd-rules, readOnly: true}
            - {name: state, mountPath: /var/lib/opprofd}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: opprofd, defaultMode: 256}
        - name: rules
          configMap: {name: opprofd}
        - name: state
          hostPath: {path: /var/lib/opprofd, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {sizeLimit: 4Gi}
