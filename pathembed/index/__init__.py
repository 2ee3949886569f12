"""Which stored tiles lie near a vector: tables in Milvus, and codes in faiss."""
