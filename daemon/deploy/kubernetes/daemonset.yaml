# Needs the image from ../Dockerfile and the Secret `opprofd`. See docs/guide/deploy.md.
apiVersion: v1
kind: Namespace
metadata:
  name: opprofd
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: opprofd, namespace: opprofd}
---
# For following a pod to its owner, whose name is the job's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: opprofd}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: opprofd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: opprofd}
subjects:
  - {kind: ServiceAccount, name: opprofd, namespace: opprofd}
---
# `--address opprofd.opprofd.svc` reaches every daemon.
apiVersion: v1
kind: Service
metadata: {name: opprofd, namespace: opprofd}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # or a daemon that is in trouble would go missing unnoticed
  selector: {app.kubernetes.io/name: opprofd}
  ports:
    - {name: grpc, port: 7878}
    - {name: metrics, port: 7879}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: opprofd, namespace: opprofd}
data:
  rules.json: |
    {"rules": [{"name": "gpu-jobs", "gpu": true, "settings": {"never_pause": true}}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: opprofd, namespace: opprofd}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: opprofd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opprofd}
    spec:
      hostPID: true  # the jobs are in other pods
      runtimeClassName: nvidia  # which brings NVML into the container
      nodeSelector: {nvidia.com/gpu.present: "true"}  # as the GPU Operator labels nodes
      serviceAccountName: opprofd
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
            - --token-file=/etc/opprofd/control.digests
            - --read-token-file=/etc/opprofd/read.digests
            - --ready-file=/tmp/ready
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: grpc, containerPort: 7878, hostPort: 7878}
            - {name: metrics, containerPort: 7879}
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}  # not while a rule cannot match; the log says why
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 4Gi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Where kernel.perf_event_paranoid is above 2, as on Debian and Ubuntu, lower it or add SYS_ADMIN.
              add: [SYS_PTRACE, DAC_OVERRIDE, PERFMON, CHOWN]
            seccompProfile: {type: RuntimeDefault}
            # The default profile forbids reading processes that run under another. Kubernetes 1.30 on.
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: credentials, mountPath: /etc/opprofd, readOnly: true}
            - {name: rules, mountPath: /etc/opprofd-rules, readOnly: true}
            - {name: state, mountPath: /var/lib/opprofd}
            - {name: pods, mountPath: /var/log/pods, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: opprofd, defaultMode: 256}
        - name: rules
          configMap: {name: opprofd}
        - name: state
          hostPath: {path: /var/lib/opprofd, type: DirectoryOrCreate}
        - name: pods  # the names of its folders give each pod's name and namespace
          hostPath: {path: /var/log/pods, type: Directory}
        - name: tmp
          emptyDir: {sizeLimit: 4Gi}
