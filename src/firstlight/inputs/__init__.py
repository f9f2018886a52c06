"""From what users write to token ids, and back."""
