"""What is done to each score, and which scores are visible, as one small expression that every backend runs.

| Module | Job |
|---|---|
| `values` | The expression, and the torch operations that build one |
| `programs` | An expression as the text, tensors and numbers of a `Term`, and back |
| `functions`, `borrowing` | From a user's function to such a `Term`, also if it cannot be traced |
| `builtins` | The soft cap, bias, ALiBi and masks as expressions; those of a whole call |
| `algebra` | Derivatives, and gathering constant factors |
| `evaluate` | An expression in PyTorch operations |
| `lowering` | An expression as the flat code that the CUDA and Triton emitters print |
"""
