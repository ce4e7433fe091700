"""What was used: tracking real tensors, who holds them, and what to change."""
