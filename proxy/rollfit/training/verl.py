"""The public path of verl's adapter."""

from rollfit.training.trainers.verl import concat, to_data_proto

__all__ = ["concat", "to_data_proto"]
