"""Undivided as an attention back end of vLLM, which finds `_plugin` by an entry point. There is nothing to import.

`_step`, `_layer` and `_latent` make the calls and need no vLLM. `_backend` and `_latent_backend` give them its classes.
"""

__all__: list[str] = []
