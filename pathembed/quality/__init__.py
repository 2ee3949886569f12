"""`qc`: blurred, inked, duplicated and unusual slides, and batch effects."""
