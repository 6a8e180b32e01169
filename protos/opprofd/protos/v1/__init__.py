"""Version 1 of the API. `protos/generate` writes the stubs."""
