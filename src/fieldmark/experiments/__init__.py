"""The demo, the papers' experiments and simulated interviews."""
