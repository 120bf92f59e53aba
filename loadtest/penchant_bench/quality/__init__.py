"""How good the models are on a real log, beside their peers."""
