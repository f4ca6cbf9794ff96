"""Drop-ins for other attention interfaces. Each is a thin translation to the public API."""
