"""The public path of the supervisor."""

from rollfit.training.cluster.supervisor import Launch, Supervisor

__all__ = ["Launch", "Supervisor"]
