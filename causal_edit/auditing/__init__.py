"""Measures, their intervals, the guards beside them, and reports."""
