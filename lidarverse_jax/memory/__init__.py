"""What a model remembers between blocks: attention keys and values, voxels and actors."""
