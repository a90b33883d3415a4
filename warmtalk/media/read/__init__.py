"""Reading the pictures, recordings and videos that users give."""
