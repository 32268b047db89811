"""The trainer's side: a client for the gateways, and batches built from their records."""
