# Lets a trainer on this machine update vLLM's weights:
#
#     docker compose -f deploy/compose.yaml -f deploy/compose.weight-updates.yaml up --build
#
# The routes for that take no key, and whoever reaches them can replace or stop the model. So vLLM
# leaves the default network, where agents' containers belong, and is published on loopback only.
services:
  vllm:
    environment:
      VLLM_SERVER_DEV_MODE: "1"
    networks: [model]
    ports:
      - 127.0.0.1:8000:8000

  rollfit:
    networks: [default, model]

  prometheus:
    networks: [default, model]

networks:
  model:
