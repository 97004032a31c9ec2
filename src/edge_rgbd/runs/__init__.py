"""The run directory: a trained and calibrated network, and the record of how it was made."""
