"""Case folders: reading, recording, listing and running them."""
