"""Pictures for a language model: from messages to pixels, and through its tower to rows of its stream."""
