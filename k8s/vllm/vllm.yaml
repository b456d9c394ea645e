apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: vllm}
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would set VLLM_PORT, which vLLM reads as its own setting.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        # The user that vLLM's image has for this.
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        # Through the API, so it works with any storage, and sees only its key's project.
        - name: download
          image: tuneyard-api
          args: [download, $(JOB), model, --output, /job]
          envFrom:
            - configMapRef: {name: vllm}
          env:
            - {name: TUNEYARD_URL, value: "http://api:8000"}
            - name: TUNEYARD_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-keys, key: TUNEYARD_API_KEY}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: job, mountPath: /job}
      containers:
        - name: vllm
          image: vllm
          command: [vllm, serve]
          args: [/job/model, --served-model-name, $(MODEL_NAME), --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: vllm}
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-keys, key: VLLM_API_KEY}
            - {name: HOME, value: /home/vllm}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: "1", memory: 32Gi}
          # It loads and compiles the model before it listens.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: job, mountPath: /job, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: job, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# vLLM's key guards only some of its paths, so only the namespaces with this label reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: vllm}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {tuneyard/calls-vllm: "true"}
      ports: [{port: 8000}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: api}
      ports: [{port: 8000}]
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
