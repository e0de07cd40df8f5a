"""The loader: prefetch, lockstep between ranks, and the ledger that makes its state."""
