"""Checkpoints: safetensors by parameter name, which open on any rank count and ZeRO stage."""
