"""What a KV page holds, and where pages live."""
