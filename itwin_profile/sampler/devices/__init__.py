"""Reads each GPU's sensors, and keeps its recent history of energy, power and utilisation."""
