"""The calls of a serving engine: packed queries of any lengths, over a cache in pages."""
