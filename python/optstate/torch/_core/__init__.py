"""What optimizers, tables and checkpoints share."""
