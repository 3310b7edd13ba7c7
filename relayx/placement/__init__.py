"""Placement by measurement: where several back ends accept a part of the graph, the cheapest gets it."""

from relayx.placement.records import choices

__all__ = ["choices"]
