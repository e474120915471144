"""The user's own `IterableDataset`. Each lane runs it as one of the workers of torch's DataLoader would."""
