apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: api}
    spec:
      serviceAccountName: tuneyard
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: api}
      containers:
        - name: api
          image: tuneyard-api
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: tuneyard-secrets}
            - secretRef: {name: tuneyard-s3, optional: true}
            - secretRef: {name: tuneyard-hub, optional: true}
          env:
            - name: TUNEYARD_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tuneyard-secrets, key: TUNEYARD_REDIS_PASSWORD}
            - {name: TUNEYARD_REDIS_URL, value: "redis://:$(TUNEYARD_REDIS_PASSWORD)@redis:6379/0"}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            # Each upload to S3 that is under way holds some 100 MiB.
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests go on arriving until the Ingress has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: data}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8000, targetPort: http}
