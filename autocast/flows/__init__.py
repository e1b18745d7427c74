"""The flows behind the public functions, one in each file or folder, and the steps that they share."""
