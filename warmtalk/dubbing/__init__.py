"""Dubbing only the face: finding shots and faces, cropping for the model, and blending its frames back."""
