"""Images in a chat: their files, their tokens, and the tower that makes their embeddings."""
