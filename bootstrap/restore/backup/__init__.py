"""What a restore derived, as one tar file that another machine can start from."""
