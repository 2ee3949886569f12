"""Features in and out of a collection, in the formats of TRIDENT, CLAM and STAMP."""
