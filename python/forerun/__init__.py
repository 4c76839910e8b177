"""The parts of Forerun that need PyTorch."""
