"""Plug-ins for torch.distributed.checkpoint."""
