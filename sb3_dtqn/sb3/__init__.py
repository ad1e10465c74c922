"""Every reliance on a private or surprising part of SB3, the zoo, PyTorch or ale-py."""
