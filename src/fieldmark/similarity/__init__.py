"""Perceptual similarity metrics learned from judgments (Wah et al. 2015)."""
