"""Files on object storage: bounded, merged and retried requests. Nothing here knows a file format."""
