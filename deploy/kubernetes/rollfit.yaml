# vLLM with rollfit as a native sidecar (Kubernetes 1.29 or later). See docs/deploy.md.
apiVersion: v1
kind: Service
metadata:
  name: rollfit
spec:
  # One name per pod, rollfit-N.rollfit: a rollout stays on one gateway, and the trainer reads all.
  clusterIP: None
  # The trainer must still reach a gateway's store while its vLLM restarts.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rollfit
  ports:
    - { name: rollfit, port: 8100, targetPort: rollfit }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollfit
spec:
  serviceName: rollfit
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: rollfit
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rollfit
      annotations:
        # These can name one port only. podmonitor.yaml scrapes vLLM too.
        prometheus.io/scrape: "true"
        prometheus.io/port: "8100"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      # A Service named rollfit or vllm would otherwise set ROLLFIT_PORT or VLLM_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - name: rollfit
          image: rollfit:0.3.0
          restartPolicy: Always # a sidecar: it starts before vLLM and stops after it
          env:
            - name: ROLLFIT_UPSTREAM
              value: http://127.0.0.1:8000
            - name: ROLLFIT_ADMIN_KEY
              valueFrom:
                secretKeyRef: { name: rollfit, key: admin-key }
            # Any pod can reach the port, so only the rollouts that the trainer opened are served.
            # For a trainer that opens none, give ROLLFIT_API_KEY from the secret instead.
            - name: ROLLFIT_REQUIRE_OPEN
              value: "true"
            # Under the grace period, so that a call that runs on is ended and recorded, not killed.
            - name: ROLLFIT_DRAIN_TIMEOUT
              value: "50"
            # Set these two to the trainer's own limits.
            - name: ROLLFIT_MAX_PROMPT_TOKENS
              value: "4096"
            - name: ROLLFIT_MAX_RESPONSE_TOKENS
              value: "512"
          ports:
            - { name: rollfit, containerPort: 8100 }
          # vLLM is not started until this passes, so /ready here would wait for ever.
          startupProbe:
            httpGet: { path: /health, port: rollfit }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: rollfit }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: rollfit }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: store, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --max-model-len=4608
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --logprobs-mode=processed_logprobs
            - '--weight-transfer-config={"backend":"nccl"}'
          env:
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
          envFrom:
            # Only weight-updates.yaml makes this, together with the policy that it needs.
            - configMapRef: { name: rollfit-weight-updates, optional: true }
          ports:
            - { name: vllm, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: vllm }
            failureThreshold: 180
          livenessProbe:
            httpGet: { path: /health, port: vllm }
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 4Gi } }
  volumeClaimTemplates:
    # SQLite needs a block volume or a local disk, not NFS.
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
