"""Subject detection."""
