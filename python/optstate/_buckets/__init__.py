"""S3, Google Cloud Storage and Azure through obstore, as stores of the C library. Imported at the first URL."""
