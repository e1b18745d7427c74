"""Work on more than one model: recording and comparing an application, folders, and batches."""
