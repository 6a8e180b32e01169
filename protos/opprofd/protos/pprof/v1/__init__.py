"""`protos/generate` writes the stubs."""
