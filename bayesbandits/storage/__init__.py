"""An agent as a log of events in a store. Nothing here imports JAX or knows a model."""
