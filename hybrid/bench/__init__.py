"""`hybrid bench`: each accelerator kernel beside its plain path, and how busy each pipeline keeps the accelerator."""
