"""Collect the crops of many objects from a video, so that the user names each object only once."""
