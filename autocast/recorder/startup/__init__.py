"""This folder is put on the application's ``PYTHONPATH``, so it holds nothing but ``sitecustomize``."""
