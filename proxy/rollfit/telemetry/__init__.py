"""Metrics, logs and spans, all derived from the record of a call."""
