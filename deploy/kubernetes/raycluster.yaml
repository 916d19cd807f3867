# A Ray cluster for `ray job submit`. It needs the KubeRay operator.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rollbook
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      dashboard-host: 0.0.0.0
      num-cpus: "0"  # for runs' drivers alone
    template:
      spec:
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray-head
            image: rollbook:local  # replace with yours
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: rollbook-ray, key: RAY_AUTH_TOKEN}
            envFrom:
              - secretRef: {name: rollbook-store}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-worker
              image: rollbook:local  # replace with yours, built with EXTRAS=vllm
              # KubeRay's wait-gcs-ready container needs the token, and copies `env` but not `envFrom`.
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: rollbook-ray, key: RAY_AUTH_TOKEN}
              envFrom:
                - secretRef: {name: rollbook-store}
              resources:
                requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
