"""The public path of the gateways on Ray."""

from rollfit.training.cluster.ray import Gateways, start_gateways

__all__ = ["Gateways", "start_gateways"]
