"""The pipeline from a photo to its subjects, parts, features and classes."""
