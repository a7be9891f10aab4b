"""How rows become a belief: one method a file, and the history that they share."""
