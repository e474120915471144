"""Just enough for Mosaic to import. The real package would replace a CPU torch with a CUDA build."""
