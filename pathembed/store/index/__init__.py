"""Finding the stored tiles that lie near a vector, through Milvus or through codes in faiss."""
