"""End-to-end tests on one GPU, with real NCCL ranks."""
