"""The contract for embedding, rerank, score, classify and reward models."""
