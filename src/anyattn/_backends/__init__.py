"""The implementations. They share `base` and never import each other."""
