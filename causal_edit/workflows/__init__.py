"""Whole jobs, chained from the layers below."""
