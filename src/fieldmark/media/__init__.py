"""Image decoding, metadata and file discovery."""
