"""How a neural belief is trained, in the default form and in the paper's."""
