"""Classifiers, calibration and open-set scoring on embeddings."""
