"""What runs on this machine: selecting it, loading it, and calibrating, preparing and verifying it."""
