"""Trains an EAGLE-3 drafter on the answers of its target."""
