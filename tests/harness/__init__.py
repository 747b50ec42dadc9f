"""What the tests share: the float64 reference, the cases, the accuracy rule and hostile memory."""
