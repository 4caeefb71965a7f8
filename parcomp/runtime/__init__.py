"""What generated code needs while it runs: the mesh, shards, buffers and streams."""
