# resurge beside a service, in one pod. Untested on a cluster; only its resurge.toml is checked.
apiVersion: v1
kind: ConfigMap
metadata:
  name: billing-resurge
data:
  resurge.toml: |
    brokers = "kafka:9093"
    group = "billing"
    topics = ["orders"]

    [handler]
    url = "http://127.0.0.1:8080/orders"

    [admin]
    listen = "0.0.0.0:9464"

    [kafka]
    "security.protocol" = "SASL_SSL"
    "sasl.mechanism" = "SCRAM-SHA-256"
    "sasl.username" = "billing"
    "sasl.password" = "${KAFKA_PASSWORD}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing
spec:
  replicas: 3
  selector:
    matchLabels: { app: billing }
  template:
    metadata:
      labels: { app: billing }
    spec:
      # resurge's shutdown_timeout of 25 s, and then the service's own.
      terminationGracePeriodSeconds: 45
      # As a native sidecar (Kubernetes 1.29) the service starts before resurge, and stops only after it.
      initContainers:
        - name: service
          image: billing:latest
          restartPolicy: Always
          startupProbe:
            tcpSocket: { port: 8080 }
            periodSeconds: 2
            failureThreshold: 60
      containers:
        - name: resurge
          image: resurge:latest
          env:
            - { name: RESURGE_CONFIG, value: /etc/resurge/resurge.toml }
            - name: KAFKA_PASSWORD
              valueFrom:
                secretKeyRef: { name: billing-kafka, key: password }
          ports:
            - { name: admin, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
          resources:
            requests: { cpu: 100m, memory: 192Mi }
            # The default `memory` of 128 MiB, the idle process, and room to spare.
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: config, mountPath: /etc/resurge, readOnly: true }
      volumes:
        - name: config
          configMap: { name: billing-resurge }
