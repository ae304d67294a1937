"""Interviews with simulated users."""
