# Lets a trainer update vLLM's weights. The routes for that take no key, and whoever reaches them
# can replace or stop the model. So this file closes vLLM's port before it turns them on. Apply it
# only where the cluster's network plug-in enforces a NetworkPolicy. See docs/deploy.md.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollfit-weight-updates
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: rollfit
  policyTypes: [Ingress]
  ingress:
    # Agents, and everyone else, reach the gateway alone.
    - ports:
        - { port: rollfit }
    # Any port, since NCCL picks its own.
    - from:
        - podSelector:
            matchLabels:
              rollfit/trainer: "true"
    # A trainer may point one pod's gateway at another's vLLM.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: rollfit
      ports:
        - { port: vllm }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: rollfit-weight-updates
data:
  VLLM_SERVER_DEV_MODE: "1"
