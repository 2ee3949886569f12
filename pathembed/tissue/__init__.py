"""`tissue train` and `tissue map`: a class of tissue for every stored tile."""
