"""SGLang from 0.5.12 on, through its OpenAI-compatible routes."""
