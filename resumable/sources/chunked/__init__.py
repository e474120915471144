"""Sources with an index of counted chunks: what litdata and Mosaic have in common."""
