"""The live agent: its compiled round, its ledger of decisions and its file."""
