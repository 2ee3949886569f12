"""Slides that are not on a disk: in buckets, on web servers and behind DICOMweb."""
