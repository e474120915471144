"""How many rows a plan will give, from metadata and from samples. Nothing here moves a lane."""
