# Three replicas that serve the artifacts on the volume claim `models`. First:
#   kubectl create secret generic zmlc --from-file=keys
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zmlc
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: zmlc }
  template:
    metadata:
      labels: { app: zmlc }
    spec:
      # The pause below, and then the server's 120 s for its last requests.
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      containers:
        - name: zmlc
          image: zmlc # as you pushed it
          args: ["serve", "/models", "--host", "0.0.0.0", "--strict", "--api-key-file", "/secrets/keys"]
          ports:
            - { name: http, containerPort: 8080 }
          # The threads follow the CPU limit, and a generator's cache follows the memory limit.
          resources:
            limits: { cpu: "4", memory: 8Gi }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /health, port: http }
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
          lifecycle:
            # Requests still arrive until the service has dropped this pod.
            preStop:
              exec: { command: ["sleep", "10"] }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: keys, mountPath: /secrets, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: keys
          secret: { secretName: zmlc }
---
apiVersion: v1
kind: Service
metadata:
  name: zmlc
spec:
  selector: { app: zmlc }
  # Cached prompts and stored responses belong to one replica.
  sessionAffinity: ClientIP
  ports:
    - { port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: zmlc
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: zmlc }
