"""Reading calibration data and splitting it into feeds."""
