"""From neighbours to translations: confidence, lexicons and glossaries."""
