"""Sources made of other sources: mixtures and packers."""
