"""ost.save and ost.async_save."""
