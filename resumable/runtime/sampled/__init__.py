"""A loader over a map-style dataset and a sampler, as torch's DataLoader takes them.

Each rank is one lane. Its sampler runs in the training process, and its workers load the batches in turn.
"""
