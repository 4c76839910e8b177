"""Trains an EAGLE-3 or DSpark drafter on the answers of its target."""
