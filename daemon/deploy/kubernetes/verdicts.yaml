# Follows every daemon, and gives Prometheus each job's verdict. Needs the Secret `opprofd-verdicts`.
apiVersion: apps/v1
kind: Deployment
metadata: {name: opprofd-verdicts, namespace: opprofd}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two would raise each alert twice
  selector:
    matchLabels: {app.kubernetes.io/name: opprofd-verdicts}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opprofd-verdicts}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65534, fsGroup: 65534}
      containers:
        - name: verdicts
          image: opprofd:latest
          imagePullPolicy: IfNotPresent
          args:
            - top
            - --metrics=0.0.0.0:9465
            - --address=opprofd.opprofd.svc
            - --tls-ca=/etc/opprofd/ca.crt
            - --token-file=/etc/opprofd/read.token
            - --serve-cert=/etc/opprofd/server.crt
            - --serve-key=/etc/opprofd/server.key
            - --serve-token-file=/etc/opprofd/read.token
          ports:
            - {name: metrics, containerPort: 9465}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: credentials, mountPath: /etc/opprofd, readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: opprofd-verdicts, defaultMode: 288}
---
apiVersion: v1
kind: Service
metadata: {name: opprofd-verdicts, namespace: opprofd}
spec:
  selector: {app.kubernetes.io/name: opprofd-verdicts}
  ports:
    - {name: metrics, port: 9465}
