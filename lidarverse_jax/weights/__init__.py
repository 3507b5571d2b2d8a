"""Model packages, the importer for the authors' checkpoints, and the shipped `mini`."""
