"""Words: captions as embeddings, motion as a sentence, and a sentence as a scene graph."""
