"""The folders that Triton serves: encoders' entries and slide classifiers."""
