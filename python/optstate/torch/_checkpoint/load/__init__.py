"""The loader behind ost.load, the manager and ost.StorageReader."""
