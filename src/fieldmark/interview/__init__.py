"""Interactive categorization from similarity judgments (Wah et al. 2015)."""
