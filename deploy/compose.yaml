# vLLM on an NVIDIA GPU, rollfit, Prometheus and Grafana:
#
#     docker compose -f deploy/compose.yaml up --build
#
# Add compose.weight-updates.yaml to let a trainer update vLLM's weights.
# A variable with no value here is passed on from your shell, if it is set there.
services:
  vllm:
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --max-model-len=${MAX_MODEL_LEN:-4608}
      - --enable-auto-tool-choice
      - --tool-call-parser=${TOOL_CALL_PARSER:-hermes}
      - --logprobs-mode=processed_logprobs
      - '--weight-transfer-config={"backend":"nccl"}'
    environment:
      HF_TOKEN:
      VLLM_NO_USAGE_STATS: "1"
    volumes:
      - models:/root/.cache/huggingface
    shm_size: 4gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }

  rollfit:
    build: ..
    image: rollfit:0.3.0
    restart: unless-stopped
    depends_on: [vllm] # so that vLLM stops last, and answers the calls in flight
    stop_grace_period: 60s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      ROLLFIT_UPSTREAM: http://vllm:8000
      # Under the grace period, so that a call that runs on is ended and recorded, not killed.
      ROLLFIT_DRAIN_TIMEOUT: "50"
      # The port is published on loopback only. Remove this line if you publish it wider.
      ROLLFIT_ALLOW_ANYONE: "true"
      ROLLFIT_ADMIN_KEY:
      ROLLFIT_API_KEY:
      ROLLFIT_REQUIRE_OPEN:
      ROLLFIT_MAX_PROMPT_TOKENS:
      ROLLFIT_MAX_RESPONSE_TOKENS:
      ROLLFIT_TRAINER:
      ROLLFIT_OTLP_ENDPOINT:
      HF_TOKEN:
    ports:
      - 127.0.0.1:8100:8100
    volumes:
      - store:/data

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      # Whoever reaches the port may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rollfit.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  models:
  store:
  metrics:
