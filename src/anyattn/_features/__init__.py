"""What each option means, in plain PyTorch."""
