"""What an operator sees of the calls. All of it is derived from their records.

log.py has the warnings, metrics.py is for Prometheus, and spans.py for OpenTelemetry.
"""
