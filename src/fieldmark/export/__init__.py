"""Result files, sidecars, sorted copies and resumable runs."""
