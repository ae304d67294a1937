"""Accuracy and localization metrics on a test split."""
