"""Where rows start: shards, the pieces that lanes get of them, and the stream that reads those."""
