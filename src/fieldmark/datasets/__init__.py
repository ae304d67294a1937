"""Readers for labelled collections and checklists."""
