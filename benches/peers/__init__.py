"""PyTorch, torch.compile, Liger and quack, on the Rust benchmark's cases."""
