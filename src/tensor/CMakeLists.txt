# One-sided access to tensors.
