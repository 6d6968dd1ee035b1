"""The data loader, whose position does not depend on the number of ranks."""
