"""Geometry, files, text, caching and concurrency helpers."""
