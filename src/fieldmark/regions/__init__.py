"""Region discovery and localization."""
