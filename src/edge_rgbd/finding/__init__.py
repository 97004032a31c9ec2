"""Turn a frame into the regions of its objects, by a search in depth or from a caller's boxes."""
