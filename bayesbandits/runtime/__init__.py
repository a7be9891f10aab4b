"""Compiled calls for a live agent, on packed and padded arrays. It knows no ledger and no file."""
