"""Top-k attention. `lists` compacts the indices, the general forward follows that table, and `backward` is its own."""
