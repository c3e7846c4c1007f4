"""The devices that run programs."""
