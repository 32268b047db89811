"""How many prompt tokens vLLM will see in a request."""
