"""Gateways that the trainer starts and keeps running. Only `ray` imports Ray."""
