"""The structure of a reply: reasoning and tool calls read from it, and JSON schemas imposed on it."""
