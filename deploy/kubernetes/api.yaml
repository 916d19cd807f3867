# The REST API, the metrics and the viewer. docs/reference/deploying.md makes the secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollbook-api
spec:
  replicas: 1
  selector:
    matchLabels: {app: rollbook-api}
  template:
    metadata:
      labels: {app: rollbook-api}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: api
          image: rollbook:local  # replace with yours
          command: [rollbook, serve, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - secretRef: {name: rollbook-store}
            - secretRef: {name: rollbook-api}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: rollbook-api
spec:
  selector: {app: rollbook-api}
  ports:
    - {name: http, port: 8000, targetPort: http}
