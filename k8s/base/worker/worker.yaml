# It has no `replicas`, which an apply would set against the autoscaler.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: worker}
  strategy:
    # A new worker may need the very GPUs that an old one has.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tuneyard, app.kubernetes.io/component: worker}
    spec:
      serviceAccountName: tuneyard
      enableServiceLinks: false
      # TUNEYARD_STOP_GRACE_SECONDS for a last checkpoint, and as long again to upload it. An idle worker ends at once.
      terminationGracePeriodSeconds: 1200
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: tuneyard-worker-cpu
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: tuneyard-s3, optional: true}
            - secretRef: {name: tuneyard-hub, optional: true}
            # HF_TOKEN, and the trackers' keys.
            - secretRef: {name: tuneyard-workers, optional: true}
          env:
            - name: TUNEYARD_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tuneyard-secrets, key: TUNEYARD_REDIS_PASSWORD}
            - {name: TUNEYARD_REDIS_URL, value: "redis://:$(TUNEYARD_REDIS_PASSWORD)@redis:6379/0"}
            - name: TUNEYARD_NODE_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # The pod's own: pods that compile into one shared volume break each other's files.
            - {name: TUNEYARD_COMPILE_CACHE, value: /tmp/compiled}
            # Left alone, they would count all the node's cores.
            - name: TUNEYARD_DATA_CORES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            # Four preparations of up to 4Gi each, and the libraries.
            limits: {memory: 20Gi}
          # The GPUs' self-test, of up to four minutes, comes before the first heartbeat.
          startupProbe:
            exec: {command: [tuneyard, probe]}
            periodSeconds: 10
            timeoutSeconds: 20
            failureThreshold: 36
          livenessProbe:
            exec: {command: [tuneyard, probe]}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 6
          readinessProbe:
            exec: {command: [tuneyard, probe, --ready]}
            periodSeconds: 30
            timeoutSeconds: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: data}
        # NCCL needs more than the default 64 MB. What is used counts toward the memory limit.
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
