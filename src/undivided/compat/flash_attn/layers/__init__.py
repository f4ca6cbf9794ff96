"""Of the layers, only the function that applies rotary embeddings."""

__all__: list[str] = []
