"""Frozen DINOv2 encoders: image crops to tokens."""
