"""One local SQLite file: every call, and every finished rollout."""
