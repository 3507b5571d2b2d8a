"""Closing the loop: a vehicle that is driven through a scene, and sees it through the world model."""
