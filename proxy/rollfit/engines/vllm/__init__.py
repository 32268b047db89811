"""vLLM from 0.8 on, and the gateways that pass its replies on, such as LiteLLM."""
