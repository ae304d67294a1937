"""Annotated photos, contact sheets and HTML reports."""
