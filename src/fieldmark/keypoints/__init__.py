"""The keypoint network, its training, and multi-proposal consensus (Shih et al. 2015)."""
